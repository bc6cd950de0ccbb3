"""SGLang's Gated DeltaNet backend, with the convolution and recurrence done by `gdn.layer`.

SGLang still plans each batch, and copies the states that it accepts or caches after a decode.
"""

from typing import Any

import torch
from sglang.kernels.ops.mamba.gdn_prefill_track import TRACK_NONE
from sglang.srt.layers.attention.linear import utils
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.kv.decl import STATE_PART
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_exec, get_flags, get_memory, get_spec
from sglang.srt.utils import is_cpu
from torch import Tensor

from dropforge import gdn
from dropforge.engines import _tuned

_PADDING_SLOT = 0  # of eager batches; those of graphs name -1
_NOWHERE = -1  # a checkpoint's position, for a row that saves none
_LARGEST_TREE = 64


def obstacle(runner: ModelRunner, kind: type) -> str | None:
    """Why a model whose linear layers SGLang gives a backend of this kind is not served."""
    if kind is not GDNAttnBackend:
        return f"it replaces GDNAttnBackend, not {kind.__name__}"
    if is_cpu():
        return "it does not serve the CPU engine"
    settings, drafts = get_exec(), get_spec()
    for option, is_set in {
        "--enable-linear-replayssm": settings.mamba.enable_linear_replayssm,
        "--enable-linear-replayssm-spec": settings.mamba.enable_linear_replayssm_spec,
        "--enable-mis": settings.features.enable_mis,
        "--enable-nvidia-megakernel": settings.kernel.enable_nvidia_megakernel,
        "--enable-unified-memory": get_memory().enable_unified_memory,
        "--enable-torch-compile": get_flags().capture.enable_torch_compile,
        "gdn_round_beta_to_input_dtype": getattr(
            runner.model_config.hf_config, "gdn_round_beta_to_input_dtype", False
        ),
    }.items():
        if is_set:
            return f"it does not support {option}"
    size = drafts.speculative_num_draft_tokens or 0
    if (drafts.speculative_eagle_topk or 0) > 1 and size > _LARGEST_TREE:
        return f"it verifies trees of up to {_LARGEST_TREE} drafts, not {size}"
    pools = runner.token_to_kv_pool.layer_router.part_view(STATE_PART).mamba_cache
    return _tuned.obstacle(
        torch.device(runner.device),
        runner.dtype,
        pools.temporal.shape[-2:],
        (pools.conv[0].dtype, pools.temporal.dtype),
    )


class DropforgeGDNBackend(GDNAttnBackend):
    def __init__(self, model_runner: ModelRunner) -> None:
        super().__init__(model_runner)
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self._first_layer = min(self.state_layer_indices, default=None)
        self._prefills: dict[str, Any] = {}  # made once a batch, for all of its layers
        self._parents: Tensor | None = None  # likewise, by the first layer
        self._graph_positions = torch.empty(
            self.prefill_graph_max_seqs, dtype=torch.int32, device=self.device
        )

    def _create_kernel_dispatcher(self, backends: utils.LinearAttnBackends) -> Any:
        """No kernel of this is run. With Triton's, SGLang compiles none of FlashInfer's at
        start-up, and captures prefills in its CUDA graphs."""
        triton = utils.LinearAttnKernelBackend.TRITON
        return super()._create_kernel_dispatcher(utils.LinearAttnBackends(triton, triton, triton))

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        mode, plan = forward_batch.logical_forward_mode, self.forward_metadata
        if mode.is_decode_or_idle() or mode.is_target_verify() or plan.query_start_loc is None:
            return
        self._prefills = {"has_initial_state": forward_batch.extend_prefix_lens > 0}
        if plan.has_mamba_track_mask:
            rows, lengths = plan.mamba_track_mask_indices, forward_batch.mamba_track_aligned_lens()
            positions = torch.full_like(lengths, _NOWHERE).index_copy_(0, rows, lengths[rows])
            self._save_at(positions, plan.mamba_track_indices[: len(positions)])

    def _fill_prefill_graph_metadata(self, *, meta: Any, **batch: Any) -> None:
        """Runs before a graph is captured or replayed, and refills tables that stay in place."""
        super()._fill_prefill_graph_metadata(meta=meta, **batch)
        self._prefills = {"has_initial_state": meta.has_initial_state}
        if meta.track:
            positions = self._graph_positions[: meta.max_seqs]
            window_end = meta.track_conv_start + self.conv_states_shape[-1]
            torch.sub(window_end, meta.cu_seqlens[:-1], out=positions)
            self._save_at(
                positions.masked_fill_(meta.track_mode == TRACK_NONE, _NOWHERE), meta.track_dst
            )

    def _save_at(self, positions: Tensor, slots: Tensor) -> None:
        self._prefills["checkpoints"] = gdn.Checkpoints(positions[:, None], slots[:, None])

    def forward_decode(
        self,
        layer: RadixLinearAttention,
        forward_batch: ForwardBatch,
        mixed_qkv: Tensor | tuple[Tensor, Tensor],
        a: Tensor,
        b: Tensor,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Qwen3.5 passes its two projections whole, and takes z back with the output."""
        z = None
        if isinstance(mixed_qkv, tuple):
            qkvz, ba = mixed_qkv
            mixed_qkv, z = qkvz[:, : -layer.v_dim], qkvz[:, -layer.v_dim :]
            b, a = ba.chunk(2, dim=1)
        pools = self.state_layer_cache(layer.layer_id)
        slots, count = self.forward_metadata.mamba_cache_indices, len(mixed_qkv)
        out = self._layer(layer, pools, mixed_qkv, a, b, state_indices=slots[:count], decodes=count)
        self._track_mamba_state_decode(
            forward_batch, pools.conv[0], pools.temporal, slots, layer.layer_id
        )
        return out[None] if z is None else (out[None], z.view_as(out))

    def forward_extend(
        self,
        layer: RadixLinearAttention,
        forward_batch: ForwardBatch,
        mixed_qkv: Tensor,
        a: Tensor,
        b: Tensor,
        linear_attn_output: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        pools = self.state_layer_cache(layer.layer_id)
        if forward_batch.forward_mode.is_target_verify():
            return self._verify(layer, pools, forward_batch, mixed_qkv, a, b).flatten(0, 1)[None]
        return self._layer(
            layer,
            pools,
            mixed_qkv,
            a,
            b,
            out=None if linear_attn_output is None else linear_attn_output[0],
            offsets=self.forward_metadata.query_start_loc,
            state_indices=self.forward_metadata.mamba_cache_indices,
            **self._prefills,
        )[None]

    def _verify(
        self, layer: RadixLinearAttention, pools: Any, batch: ForwardBatch, *inputs: Tensor
    ) -> Tensor:
        plan = self.forward_metadata
        qkv, a, b = (x.view(-1, batch.spec_info.draft_token_num, x.shape[1]) for x in inputs)
        slots = plan.mamba_cache_indices[: len(qkv)]
        rows = utils.select_verify_intermediate_state_indices(
            self.verify_intermediate_state_indices,
            batch.req_pool_indices,
            lambda: slots >= 0,
            self.req_to_token_pool.size,
            plan.verify_scratch_rows,
        )[: len(qkv)]
        if layer.layer_id == self._first_layer:  # A graph must hold this: the links arrive late.
            children, siblings = plan.retrieve_next_token, plan.retrieve_next_sibling
            self._parents = None if children is None else parents_of(children, siblings)
        journal = None
        if pools.intermediate_ssm_u is not None:  # A chain's compact form, which SGLang replays.
            tuples = pools.intermediate_ssm_g, pools.intermediate_ssm_k, pools.intermediate_ssm_u
            journal = gdn.Journal(*tuples, rows=rows, log_decay=True)
        return self._layer(
            layer,
            pools,
            qkv,
            a,
            b,
            windows=pools.intermediate_conv_window[0],
            state_indices=slots,
            update_state=False,
            journal=journal,
            drafts=gdn.Drafts(states=pools.intermediate_ssm, rows=rows, parents=self._parents),
        )

    def _layer(
        self,
        layer: RadixLinearAttention,
        pools: Any,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        windows: Tensor | None = None,
        **sequences: Any,
    ) -> Tensor:
        activation: gdn.Activation = "silu" if layer.activation else "none"
        return gdn.layer(
            qkv,
            gdn.Conv(layer.conv_weights, pools.conv[0], layer.bias, activation, windows),
            state=pools.temporal,
            g=a,
            beta=b,
            a_log=layer.A_log,
            dt_bias=layer.dt_bias,
            decay_form="raw",
            beta_form="sigmoid",
            l2_norm=True,
            null_slot=_PADDING_SLOT,
            batch_invariant=self._batch_invariant,
            **sequences,
        )


def parents_of(children: Tensor, siblings: Tensor) -> Tensor:
    """Each draft's parent [N, S], from its first child and next sibling, with -1 for none.

    No link leads to the root, so its column takes the writes for missing links and means nothing.
    """
    size = children.shape[1]
    drafts = torch.arange(size, device=children.device).expand_as(children)
    of_eldest = drafts.scatter(1, children.long().clamp(0, size - 1), drafts)
    eldest = drafts.scatter(1, siblings.long().clamp(0, size - 1), drafts)
    for _ in range((size - 2).bit_length()):  # Each pass reaches twice as far back.
        eldest = eldest.gather(1, eldest)
    return of_eldest.gather(1, eldest)
