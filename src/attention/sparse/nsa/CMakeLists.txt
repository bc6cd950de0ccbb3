# Native sparse attention.
