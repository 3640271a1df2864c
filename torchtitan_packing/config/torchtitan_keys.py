"""The keys of torchtitan 0.2.2 whose features we lack, so that its config files still parse."""

from typing import Any

_SCALE = "torchtitan 0.5's own trainer has it, and can use our loader: see docs/recipes/scale.md."
_CONVERTERS = "torchtitan 0.2.2's own trainer has them, and can use our plug-in: see docs/torchtitan.md."

# Accepted at this value, which switches the feature off, and refused at any other: (type, value, advice).
SWITCHED_OFF: dict[str, tuple[Any, Any, str]] = {
    "job.custom_config_module": (str, "", ""),
    "experimental.custom_args_module": (str, "", ""),
    "model.converters": (tuple[str, ...], (), _CONVERTERS),
    "optimizer.early_step_in_backward": (bool, False, ""),
    "training.gc_debug": (bool, False, ""),
    "parallelism.tensor_parallel_degree": (int, 1, _SCALE),
    "parallelism.enable_async_tensor_parallel": (bool, False, _SCALE),
    "parallelism.pipeline_parallel_degree": (int, 1, _SCALE),
    "parallelism.expert_parallel_degree": (int, 1, _SCALE),
    "parallelism.expert_tensor_parallel_degree": (int, 1, ""),
    "checkpoint.create_seed_checkpoint": (bool, False, "debug.seed gives the same weights on any ranks."),
    "activation_checkpoint.visualize_memory_budget_pareto": (bool, False, ""),
    "activation_checkpoint.debug": (bool, False, ""),
    "comm.mode": (str, "default", ""),
    "memory_estimation.enable": (bool, False, ""),
    "fault_tolerance.enable": (bool, False, ""),
    "debug.moe_force_load_balance": (bool, False, ""),
}

# Accepted at any value of the type: they tune a feature that is off, or change no result.
NO_EFFECT: dict[str, Any] = {
    "model.print_after_conversion": bool,
    "training.dataloader.persistent_workers": bool,
    "validation.dataloader.persistent_workers": bool,
    "parallelism.disable_loss_parallel": bool,
    "parallelism.module_fqns_per_model_part": list[list[str]] | None,
    "parallelism.pipeline_parallel_first_stage_less_layers": int,
    "parallelism.pipeline_parallel_last_stage_less_layers": int,
    "parallelism.pipeline_parallel_layers_per_stage": int | None,
    "parallelism.pipeline_parallel_schedule": str,
    "parallelism.pipeline_parallel_schedule_csv": str | None,
    "parallelism.pipeline_parallel_microbatch_size": int,
    "parallelism.pipeline_parallel_expert_parallel_overlap": bool,
    "parallelism.context_parallel_load_balancer": str | None,
    "parallelism.context_parallel_rotate_method": str,
    "parallelism.expert_parallel_comm_backend": str,
    "checkpoint.enable_ft_dataloader_checkpoints": bool,
    "checkpoint.initial_load_in_hf_quantized": bool,  # The model's config.json says so.
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": tuple[str, ...],
    "activation_checkpoint.early_stop": bool,
    "activation_checkpoint.memory_budget": float,
    "activation_checkpoint.preserve_rng_state": bool,
    "activation_checkpoint.determinism_check": str,
    "quantize.linear.float8.enable_fsdp_float8_all_gather": bool,
    "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": bool,
    "quantize.linear.float8.recipe_name": str | None,
    "quantize.linear.float8.filter_fqns": tuple[str, ...],
    "quantize.linear.float8.emulate": bool,
    "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice": str,
    "quantize.linear.mx.recipe_name": str,
    "quantize.linear.mx.filter_fqns": tuple[str, ...],
    "quantize.grouped_mm.float8.fqns": tuple[str, ...] | str,
    "quantize.grouped_mm.mx.recipe_name": str,
    "quantize.grouped_mm.mx.fqns": tuple[str, ...] | str,
    "comm.trace_buf_size": int,
    "comm.save_traces_folder": str,
    "comm.save_traces_file_prefix": str,
    "memory_estimation.disable_fake_mode": bool,
    "fault_tolerance.process_group": str,
    "fault_tolerance.process_group_timeout_ms": int,
    "fault_tolerance.replica_id": int,
    "fault_tolerance.group_size": int,
    "fault_tolerance.min_replica_size": int,
    "fault_tolerance.semi_sync_method": str | None,
}
