"""The flags of ms-swift that become no node: its machinery, which changes no result, and what is refused."""

from typing import NamedTuple

MACHINERY_GROUPS = {
    "Loading data": """
        dataloader_num_workers dataloader_persistent_workers dataloader_prefetch_factor dataloader_pin_memory
        dataloader_multiprocessing_context dataloader_in_order dataset_num_proc load_from_cache_file download_mode
        lazy_tokenize packing_num_proc val_dataset_shuffle label_names length_column_name
    """,
    "Speed and memory, which tunerhub plans itself": """
        attn_impl experts_impl padding_free padding_side use_liger_kernel liger_kernel_config use_logits_to_keep
        gradient_checkpointing gradient_checkpointing_kwargs vit_gradient_checkpointing use_cache tf32 max_memory
        torch_compile_backend torch_compile_mode torch_empty_cache_steps tuner_backend bnb_4bit_quant_storage
        is_binary_loss_scale template_backend enable_npu_model_patch
    """,
    "What `config.json` tells": "model_type ref_model_type reward_model_type teacher_model_type check_model",
    "Processes": """
        local_rank ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ds3_gather_for_generation zero_hpz_partition_size teacher_deepspeed offload_teacher_model
    """,
    "How an evaluation is batched": """
        per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches eval_use_gather_object
        batch_eval_metrics bf16_full_eval fp16_full_eval prediction_loss_only include_for_metrics sortish_sampler
        do_train do_eval do_predict
    """,
    "How files are saved": """
        save_only_model save_on_each_node safe_serialization max_shard_size create_checkpoint_symlink use_flash_ckpt
        enable_jit_checkpoint restore_callback_states_from_checkpoint hub_strategy hub_always_push commit_message
    """,
    "Logs": """
        logging_first_step logging_nan_inf_filter log_level log_level_replica log_on_each_node disable_tqdm debug
        skip_memory_metrics include_num_input_tokens_seen log_entropy log_rollout_offpolicy_metrics
        wandb_log_unique_prompts verbose log_interval owned_by ignore_args_error
    """,
    "Engines that generate, where tunerhub's own sampler does": """
        infer_backend stream max_batch_size write_batch_size max_logprobs use_vllm sleep_level move_model_batches
        offload_optimizer offload_model enable_flattened_weight_sync async_generate
        vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_pipeline_parallel_size
        vllm_data_parallel_size vllm_enable_expert_parallel vllm_max_model_len vllm_max_num_seqs vllm_enforce_eager
        vllm_disable_custom_all_reduce vllm_limit_mm_per_prompt vllm_max_lora_rank vllm_use_async_engine
        vllm_reasoning_parser vllm_disable_cascade_attn vllm_mm_processor_cache_gb vllm_speculative_config
        vllm_enable_prefix_caching vllm_enable_lora vllm_server_base_url vllm_server_host vllm_server_port
        vllm_server_timeout vllm_server_group_port vllm_server_pass_dataset
        sglang_tp_size sglang_pp_size sglang_dp_size sglang_ep_size sglang_enable_ep_moe sglang_mem_fraction_static
        sglang_context_length sglang_disable_cuda_graph sglang_enable_dp_attention sglang_disable_custom_all_reduce
        sglang_speculative_algorithm sglang_speculative_num_steps sglang_speculative_eagle_topk
        sglang_speculative_num_draft_tokens
        lmdeploy_tp lmdeploy_session_len lmdeploy_cache_max_entry_count lmdeploy_vision_batch_size
    """,
}

# `name=value` gives the value at which a flag asks for what tunerhub does anyway. For the others that is false.
REFUSED_GROUPS = {
    "ms-swift's plugins need ms-swift. docs/plugins.md shows how to write them for tunerhub, and --cfg names them": """
        external_plugins custom_register_path custom_dataset_info callbacks optimizer eval_metric local_repo_path
        reward_model_plugin
    """,
    "tunerhub has LoRA, QLoRA, DoRA, rsLoRA, LoRA+, full tuning and freezing, and no other tuner": """
        use_swift_lora lora_bias=none lora_dtype=float32 init_strategy lisa_activated_layers=0 lisa_step_interval
        lora_ga_batch_size lora_ga_iters lora_ga_max_length lora_ga_direction lora_ga_scale lora_ga_stable_gamma
        fourier_n_frequency fourier_scaling boft_block_size boft_block_num boft_n_butterfly_factor boft_dropout
        vera_rank vera_projection_prng_key vera_dropout vera_d_initial adapter_act adapter_length
        adalora_target_r adalora_init_r adalora_tinit adalora_tfinal adalora_deltaT adalora_beta1 adalora_beta2
        adalora_orth_reg_weight llamapro_num_new_blocks llamapro_num_groups
        reft_layer_key reft_layers reft_rank reft_intervention_type reft_args
    """,
    "weights are chosen by their names, and not by regular expressions": """
        target_regex freeze_parameters_regex trainable_parameters_regex
    """,
    "the language model always trains, and at the same rate as the parts that see": "freeze_llm vit_lr aligner_lr",
    "QLoRA is NF4 with double quantisation, or int8": """
        bnb_4bit_quant_type=nf4 bnb_4bit_use_double_quant=true hqq_axis
    """,
    "tunerhub has no such optimizer": """
        optim_args optim_target_modules use_galore galore_target_modules galore_rank galore_update_proj_gap
        galore_scale galore_proj_type galore_optim_per_parameter galore_with_embedding galore_quantization
        galore_proj_quant galore_proj_bits galore_proj_group_size galore_cos_threshold galore_gamma_proj
        galore_queue_size
    """,
    "tunerhub's loss has no such term": """
        label_smoothing_factor=0 neftune_noise_alpha enable_dft_loss enable_channel_loss mrl_dims
        average_tokens_across_devices=true ld_alpha discopop_tau loss_weights center_rewards_coefficient sft_alpha=0
        seq_kd gkd_logits_topk
    """,
    "an update has a fixed number of rows or packs, drawn at random from all the data": """
        group_by_length train_sampling_strategy=random auto_find_batch_size packing_strategy=binpack
        stopping_strategy=all_exhausted
    """,
    "a run's length is --num_train_epochs or --max_steps": "max_epochs",
    "a resume restores the whole run. To start anew from some weights, name them in --model or --adapters": """
        resume_only_model ignore_data_skip
    """,
    "prompts and tools are written by the model's own chat template. To accept that, leave the flag out": """
        agent_template response_prefix preserve_thinking add_non_thinking_prefix=true norm_bbox
        reward_template
    """,
    "name the data itself in --dataset; tunerhub recognises its columns, and keeps a cache of its own": """
        cached_dataset cached_val_dataset to_cached_dataset template_mode disable_auto_column_mapping
    """,
    "tunerhub has no decision models or rerankers": """
        decision_drop_instructions=0 decision_subsample_options=0 decision_state_as_text=0 decision_shuffle_fields
        reranker_use_activation=true
    """,
    "ranks share a job by data, ZeRO or FSDP, and torchrun starts them": """
        sequence_parallel_size=1 deepspeed_autotp_size parallelism_config accelerator_config fsdp_config use_ray
        ray_exp_name device_groups
    """,
    "tunerhub doesn't switch a GPU to its deterministic kernels": "full_determinism",
    "tunerhub has no such evaluation; `tunerhub list metrics` names what it measures": """
        eval_delay=0 acc_strategy=token generation_max_length generation_config num_generations_eval
        eval_use_evalscope eval_dataset eval_dataset_args eval_limit eval_generation_config extra_eval_args
    """,
    "tunerhub logs to TensorBoard and Weights & Biases": """
        swanlab_token swanlab_project swanlab_workspace swanlab_exp_name swanlab_notification_method
        swanlab_webhook_url swanlab_secret swanlab_sender_email swanlab_receiver_email swanlab_smtp_server
        swanlab_smtp_port swanlab_email_language swanlab_mode project trackio_space_id trackio_bucket_id
        trackio_static_space_id
    """,
    "tunerhub's sampler takes a temperature and a top-p, and gives text": """
        top_k=-1 min_p=0 repetition_penalty=1 num_beams=1 generation_num_beams=1 stop_words logprobs top_logprobs
        structured_outputs_regex vllm_quantization vllm_engine_kwargs sglang_quantization sglang_kv_cache_dtype=auto
        lmdeploy_quant_policy=0
    """,
    "tunerhub has no PPO": """
        num_ppo_epochs whiten_rewards kl_coef cliprange vf_coef cliprange_value gamma lam num_mini_batches
        local_rollout_forward_batch_size num_sample_generations response_length missing_eos_penalty
    """,
    "tunerhub's GRPO has no such variant": """
        delta dynamic_sample max_resample_times overlong_filter top_entropy_quantile=1 tau_pos tau_neg real_tau
        advantage_estimator=grpo kl_in_reward sync_ref_model ref_model_sync_steps ref_model_mixup_alpha
        multi_turn_scheduler max_turns completion_length_limit_scope use_gym_env gym_env
        chord_sft_dataset chord_sft_per_device_train_batch_size chord_enable_phi_function chord_mu_warmup_steps
        chord_mu_decay_steps chord_mu_peak chord_mu_valley teacher_kl_coef advantage_reweight
        rlsd_lambda rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps rlsd_negative_only
        sdar_loss_coef=0 sdar_gate_beta fipo_decay_rate fipo_clip_range fipo_clip_high_only=true
        fipo_safety_threshold rollout_importance_sampling_mode rollout_importance_sampling_threshold
        off_policy_sequence_mask_delta
    """,
    "tunerhub has no such reward; docs/rewards.md shows how to write one": """
        cosine_min_len_value_wrong cosine_max_len_value_wrong cosine_min_len_value_correct
        cosine_max_len_value_correct cosine_max_len repetition_n_grams repetition_max_penalty soft_max_length
        soft_cache_length
    """,
    "the reference is the model as the run began": "ref_model_revision",
    "a teacher or a reward model is opened here, by one name, which may be an adapter's": """
        teacher_adapters teacher_model_server teacher_tag_key reward_adapters
    """,
    "an upload goes to the main branch": "hub_revision",
    "the server speaks plain HTTP; put a proxy in front of it": "ssl_keyfile ssl_certfile",
    "tunerhub exports safetensors and GGUF, and quantises only GGUF": """
        quant_n_samples quant_batch_size group_size to_mcore to_hf mcore_model mcore_adapter thread_count
        test_convert_precision test_convert_dtype save_missing_weights to_peft_format
    """,
}


class Refusal(NamedTuple):
    reason: str
    neutral: str


def _refusals() -> dict[str, Refusal]:
    refusals = {}
    for reason, words in REFUSED_GROUPS.items():
        for word in words.split():
            name, _, neutral = word.partition("=")
            refusals[name] = Refusal(reason, neutral or "false")
    return refusals


MACHINERY = {name for words in MACHINERY_GROUPS.values() for name in words.split()}
REFUSED = _refusals()
