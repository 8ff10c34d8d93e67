site_name: Compile Cookbook
site_description: Where torch.compile goes in distributed PyTorch training, proved by running it
dev_addr: 127.0.0.1:8000
watch: [examples, notebooks, results]
exclude_docs: __pycache__/

nav:
  - Where does torch.compile go?: index.md
  - Start here:
      - How compile meets distributed training: primer.md
      - getting-started.md
      - glossary.md
  - DDP:
      - Which order: notebooks/ddp/ddp.ipynb
      - DDPOptimizer: notebooks/ddp/ddp_optimizer.ipynb
      - Speed of each order: notebooks/ddp/overlap.ipynb
      - A real training loop: notebooks/ddp/training_loop.ipynb
      - A real model: notebooks/ddp/real_models.ipynb
      - CUDA graphs: notebooks/gpu/cuda_graphs.ipynb
  - FSDP:
      - FSDP2 and HSDP: notebooks/fsdp/fsdp2.ipynb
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
  - Around the model:
      - Graph breaks: notebooks/training/graph_breaks.ipynb
      - Optimizers: notebooks/training/optimizers.ipynb
      - Activation checkpointing: notebooks/training/activation_checkpointing.ipynb
      - Variable lengths: notebooks/training/variable_length.ipynb
      - Loss normalization: notebooks/training/loss_normalization.ipynb
      - Diffusion: notebooks/training/diffusion.ipynb
  - Fine-tuning:
      - LoRA: notebooks/parallel/lora.ipynb
      - TRL: notebooks/training/trl.ipynb
  - Launchers and frameworks:
      - torchrun: notebooks/integrations/torchrun.ipynb
      - Lightning: notebooks/integrations/lightning.ipynb
      - Fabric: notebooks/integrations/fabric.ipynb
      - Accelerate: notebooks/integrations/accelerate.ipynb
      - Trainer: notebooks/integrations/hf_trainer.ipynb
      - Ray Train: notebooks/integrations/ray_train.ipynb
      - DeepSpeed: notebooks/integrations/deepspeed.ipynb
      - Megatron: notebooks/integrations/megatron.ipynb
      - XLA: notebooks/integrations/xla.ipynb
  - Speed:
      - Start-up time: notebooks/speed/startup.ipynb
      - Recompiles: notebooks/speed/recompiles.ipynb
      - Tuning: speed.md
  - Tools for your own job:
      - check-your-script.md
      - compare.md
      - Make your script faster: advise.md
      - Check from Python and pytest: notebooks/integrations/your_script.ipynb
      - troubleshooting.md
      - gpu.md
      - sweeps.md
  - Evidence:
      - versions.md
      - accuracy.md
      - check-evidence.md
  - Reference:
      - check.md
      - training.md
      - sandbox.md
      - parity.md
      - results.md
  - Contributing:
      - adding-a-recipe.md
      - architecture.md
      - launcher.md

theme:
  name: material
  custom_dir: tools/theme
  font: false
  logo: assets/logo.svg
  favicon: assets/logo.svg
  features:
    [content.code.copy, navigation.sections, navigation.footer, search.highlight, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: custom
      accent: custom
      toggle: { icon: material/weather-night, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: custom
      accent: custom
      toggle: { icon: material/weather-sunny, name: Switch to the light theme }

extra_css: [assets/site.css, assets/badges.css]
extra_javascript: [assets/search.js, assets/page.js]
hooks: [tools/site_hooks.py]

plugins:
  - search:
      separator: '[\W_]+' # So that orig_mod finds module._orig_mod.weight.
      pipeline: [trimmer] # The default drops common words, such as the "not" of not_compiled.

markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
