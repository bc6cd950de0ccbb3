"""vLLM's Qwen Gated DeltaNet layer, with all between its projections done by `gdn.layer`."""

from typing import Any

from torch import Tensor
from vllm.config import CompilationMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from dropforge import gdn
from dropforge.engines import _tuned
from dropforge.engines.vllm import VLLM


@PluggableLayer.register_oot(name=QwenGatedDeltaNetAttention.__name__)
class DropforgeGatedDeltaNet(QwenGatedDeltaNetAttention):
    """vLLM builds this in place of its own class, which it behaves as if `is_served` is false."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_served = VLLM.accepts(self._obstacle())
        # This flag sends a batch through the operator that includes the norm. It is left alone
        # where vLLM fuses the norm with a quantiser, or has cached a compiled graph without it.
        if (
            self.is_served
            and not self.gqa_interleaved_layout
            and isinstance(self.out_proj.quant_method, UnquantizedLinearMethod)
            and self.vllm_config.compilation_config.mode == CompilationMode.NONE
        ):
            self.enable_fused_gdn_spec_decode = True

    def _obstacle(self) -> str | None:
        if self._forward_method != self.forward_cuda:
            return f"it does not serve the {current_platform.device_name} platform"
        if self.use_replayssm:
            return "it does not keep the rings of --use-replayssm"
        if self.activation not in ("silu", "swish"):
            return f"its convolution has no activation {self.activation!r}"
        return _tuned.obstacle(
            self.vllm_config.device_config.device,
            self.model_config.dtype,
            (self.head_v_dim, self.head_k_dim),
            self.get_state_dtype(),
        )

    def _warmup_prefill_kernels(self, qkv_or_qkvz: Tensor, v_dim: int) -> None:
        if not self.is_served:
            super()._warmup_prefill_kernels(qkv_or_qkvz, v_dim)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if self.is_served:
            self._serve(mixed_qkv, b, a, None, core_attn_out)
        else:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)

    def _forward_core_fused_norm(
        self, mixed_qkv: Tensor, b: Tensor, a: Tensor, output_gate: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.is_served:
            self._serve(mixed_qkv, b, a, output_gate, core_attn_out)
        else:
            super()._forward_core_fused_norm(mixed_qkv, b, a, output_gate, core_attn_out)

    def _serve(self, qkv: Tensor, b: Tensor, a: Tensor, z: Tensor | None, out: Tensor) -> None:
        by_layer = get_forward_context().attn_metadata
        batch = by_layer.get(self.prefix) if isinstance(by_layer, dict) else None
        if batch is None:  # vLLM is measuring the model's memory, and has no pools yet.
            return

        def run(tokens: slice | Tensor, sequences: dict[str, Any]) -> None:
            gate = None if z is None else z[tokens]
            if isinstance(tokens, slice):
                self._layer(qkv[tokens], b[tokens], a[tokens], gate, out[tokens], sequences)
            else:
                out[tokens] = self._layer(qkv[tokens], b[tokens], a[tokens], gate, None, sequences)

        everything = slice(batch.num_actual_tokens)
        if not batch.num_spec_decodes:
            run(everything, _prefills(batch) if batch.num_prefills else _decodes(batch))
        elif not batch.num_prefills:
            run(everything, _drafts(batch))
        elif batch.spec_sequence_masks_cpu[: batch.num_spec_decodes].all():
            border = batch.num_spec_decode_tokens
            run(slice(border), _drafts(batch))
            run(slice(border, batch.num_actual_tokens), _prefills(batch))
        else:  # The two kinds of row alternate, and vLLM's offsets count each kind by itself.
            run(batch.spec_token_indx, _drafts(batch))
            run(batch.non_spec_token_indx, _prefills(batch))

    def _layer(
        self,
        qkv: Tensor,
        b: Tensor,
        a: Tensor,
        z: Tensor | None,
        out: Tensor | None,
        sequences: dict[str, Any],
    ) -> Tensor:
        histories, states = self.kv_cache
        conv, norm = self.conv1d, self.norm
        return gdn.layer(
            qkv,
            gdn.Conv(
                conv.weight[:, 0],
                histories if is_conv_state_dim_first() else histories.mT,
                conv.bias,
            ),
            None if z is None else gdn.Norm(z, norm.weight, norm.eps, norm.activation),
            state=states,
            out=out,
            g=a,
            beta=b,
            a_log=self.A_log,
            dt_bias=self.dt_bias,
            decay_form="raw",
            beta_form="sigmoid" if self.beta_scale == 1 else "twice_sigmoid",
            l2_norm=True,
            null_slot=NULL_BLOCK_ID,
            **sequences,
        )


def _decodes(batch: GDNAttentionMetadata) -> dict[str, Any]:
    count = batch.num_actual_tokens
    return {"state_indices": batch.non_spec_state_indices_tensor[:count], "decodes": count}


def _prefills(batch: GDNAttentionMetadata) -> dict[str, Any]:
    """With any decodes that come before them. A row that saves no state names the null block."""
    saves = batch.checkpoint
    return {
        "offsets": batch.non_spec_query_start_loc,
        "state_indices": batch.non_spec_state_indices_tensor,
        "has_initial_state": batch.has_initial_state,
        "decodes": batch.num_decodes,
        "checkpoints": saves
        and gdn.Checkpoints(saves.checkpoint_offsets[:, None], saves.state_indices[:, None]),
    }


def _drafts(batch: GDNAttentionMetadata) -> dict[str, Any]:
    drafts = gdn.Drafts(slots=batch.spec_state_indices_tensor, accepted=batch.num_accepted_tokens)
    return {"offsets": batch.spec_query_start_loc, "drafts": drafts}
