# The core orders and their traps. scripts/versions runs this under each torch release.
recipes:
  [ddp, fsdp2, fsdp1, tensor_parallel, ddp_tp, fsdp_tp, pipeline, context_parallel, expert_parallel,
   lora]
keep_going: true
parameters:
  backend: aot_eager
  device: cpu
  steps: 2
---
# Its timing is not published, so one round is enough.
recipes: [in_graph]
keep_going: true
parameters: { backend: aot_eager, device: cpu, steps: 2, rounds: 1, link_mbit: 0 }
