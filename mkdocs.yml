site_name: Compile Cookbook
site_description: Where torch.compile goes in distributed PyTorch training, proved by running it
dev_addr: 127.0.0.1:8000
watch: [examples, notebooks, results]
exclude_docs: __pycache__/

nav:
  - Home: index.md
  - getting-started.md
  - gpu.md
  - Check your script: notebooks/integrations/your_script.ipynb
  - Where to compile it: advise.md
  - troubleshooting.md
  - DDP:
      - Which order: notebooks/ddp/ddp.ipynb
      - DDPOptimizer: notebooks/ddp/ddp_optimizer.ipynb
      - Speed of each order: notebooks/ddp/overlap.ipynb
      - A real training loop: notebooks/ddp/training_loop.ipynb
      - A real model: notebooks/ddp/real_models.ipynb
      - CUDA graphs: notebooks/gpu/cuda_graphs.ipynb
  - FSDP:
      - FSDP2: notebooks/fsdp/fsdp2.ipynb
      - FSDP1: notebooks/fsdp/fsdp1.ipynb
      - Checkpoints: notebooks/fsdp/checkpoints.ipynb
      - Sharding inside the graph: notebooks/parallel/in_graph.ipynb
  - Tensor parallel:
      - On its own: notebooks/tp/tensor_parallel.ipynb
      - With DDP: notebooks/tp/ddp_tp.ipynb
      - With FSDP2: notebooks/tp/fsdp_tp.ipynb
  - Large models:
      - Pipeline parallel: notebooks/parallel/pipeline.ipynb
      - Context parallel: notebooks/parallel/context_parallel.ipynb
      - Expert parallel: notebooks/parallel/expert_parallel.ipynb
      - LoRA: notebooks/parallel/lora.ipynb
  - Compile time:
      - Start-up: notebooks/speed/startup.ipynb
      - Recompiles: notebooks/speed/recompiles.ipynb
  - Integrations:
      - torchrun: notebooks/integrations/torchrun.ipynb
      - Lightning: notebooks/integrations/lightning.ipynb
      - Fabric: notebooks/integrations/fabric.ipynb
      - Accelerate: notebooks/integrations/accelerate.ipynb
      - Trainer: notebooks/integrations/hf_trainer.ipynb
      - Ray Train: notebooks/integrations/ray_train.ipynb
      - DeepSpeed: notebooks/integrations/deepspeed.ipynb
      - Megatron: notebooks/integrations/megatron.ipynb
      - XLA: notebooks/integrations/xla.ipynb
  - Evidence:
      - check-evidence.md
      - accuracy.md
      - speed.md
      - versions.md
  - Reference:
      - check.md
      - sandbox.md
      - jobs.md
      - sweeps.md
      - parity.md
      - results.md
      - architecture.md
      - launcher.md
      - adding-a-recipe.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: { icon: material/weather-night, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: { icon: material/weather-sunny, name: Switch to the light theme }

extra_css: [assets/site.css]
extra_javascript: [assets/search.js]
hooks: [tools/site_hooks.py]

plugins:
  - search:
      separator: '[\W_]+' # So that orig_mod finds module._orig_mod.weight.
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      execute: false
      ignore_h1_titles: true
      cache: false
      no_prompt: true
      remove_tag_config:
        remove_cell_tags: [verdict] # They repeat the report above them, for nbval.

markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
