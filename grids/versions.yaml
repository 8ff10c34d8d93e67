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
---
# For the remaining pages, only the main recipe is run.
recipes: [graph_breaks]
parameters: { only: one_graph, backend: aot_eager, device: cpu, steps: 2 }
---
recipes: [optimizers]
parameters: { only: fused, backend: aot_eager, device: cpu, steps: 2 }
---
recipes: [activation_checkpointing]
parameters: { only: full, backend: aot_eager, device: cpu, steps: 2 }
---
recipes: [variable_length]
parameters: { only: marked, backend: aot_eager, device: cpu, steps: 2 }
---
recipes: [loss_normalization]
parameters: { only: token_weighted, backend: aot_eager, device: cpu, steps: 2 }
---
recipes: [diffusion]
parameters: { only: dit_blocks, backend: aot_eager, device: cpu, steps: 2 }
---
recipes: [trl]
parameters: { only: sft, backend: aot_eager, device: cpu, steps: 2 }
