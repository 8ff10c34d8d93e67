# The runs behind the front page.
recipes:
  [ddp, fsdp2, fsdp1, tensor_parallel, ddp_tp, fsdp_tp, torchrun, lightning, fabric, accelerate,
   hf_trainer, ray_train, deepspeed, megatron, pipeline, context_parallel, expert_parallel,
   in_graph, lora, graph_breaks, optimizers, activation_checkpointing, variable_length,
   loss_normalization, diffusion, trl]
parameters:
  device: cpu
  steps: 3
