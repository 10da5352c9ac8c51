site_name: jaxrules
site_description: JAX ops with hand-written backward passes that read like the textbook.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
nav:
  - Guide:
      - Home: index.md
      - A tour: tour.md
      - Make a model lighter: rewrite.md
      - Migrating: migrating.md
      - Flax: flax.md
      - Language-model losses: language-model-losses.md
      - Attention: attention.md
      - Convolutions, recurrences and CTC: layers.md
      - Sharding: sharding.md
      - When autodiff fails: when-autodiff-fails.md
      - Reading and debugging gradients: debugging.md
      - Writing a rule: writing-a-rule.md
      - Accuracy: accuracy.md
      - Performance: performance.md
      - GPUs and TPUs: accelerators.md
      - FAQ: faq.md
      - Full benchmark:
          - On a CPU: benchmarks/cpu.md
          - Estimates for an H100: benchmarks/h100.md
  - Course:
      - Overview: course/README.md
      - How backpropagation works:
          - Backpropagation: course/01-backpropagation.md
          - Why reverse mode wins: course/02-reverse-mode.md
          - Deriving the hard ones: course/03-deriving.md
          - Vanishing gradients: course/13-vanishing-gradients.md
          - A whole network, by hand: course/14-whole-network.md
      - Writing backward rules:
          - Where autodiff loses digits: course/04-accuracy.md
          - Write your own rule: course/05-your-own-rule.md
          - Convolution and pooling: course/06-convolution.md
          - Attention and the fused loss: course/07-attention.md
          - When autodiff fails: course/11-when-autodiff-fails.md
      - Training models:
          - Train with Flax: course/08-flax.md
          - Fine-tune SmolLM2: course/09-smollm2.md
          - Preferences, with DPO: course/10-dpo.md
          - One line for a model in plain JAX: course/12-rewrite.md
  - Catalogue:
      - Notation and contents: catalogue.md
      - catalogue/arithmetic.md
      - catalogue/reductions.md
      - catalogue/products.md
      - catalogue/activations.md
      - catalogue/gates.md
      - catalogue/softmax.md
      - catalogue/losses.md
      - catalogue/vector_norms.md
      - catalogue/norms.md
      - catalogue/layers.md
      - catalogue/attention.md
      - catalogue/recurrences.md
      - catalogue/head.md
      - catalogue/experts.md
      - catalogue/matrices.md
      - catalogue/solvers.md
      - catalogue/surrogates.md
  - API reference:
      - Overview: api.md
      - Ops:
          - api/arithmetic.md
          - api/reductions.md
          - api/products.md
          - api/activations.md
          - api/gates.md
          - api/softmax.md
          - api/losses.md
          - api/vector_norms.md
          - api/norms.md
          - api/layers.md
          - api/attention.md
          - api/recurrences.md
          - api/head.md
          - api/experts.md
          - api/matrices.md
          - api/solvers.md
          - api/surrogates.md
      - Tools: api-tools.md
      - Backward functions: api-backward.md
      - Flax NNX layers: api-nnx.md
      - Flax Linen layers: api-linen.md
  - Contributing:
      - Architecture: contributing/architecture.md
      - Platform code: contributing/platforms.md
      - GPU kernels: contributing/kernels.md
      - Flash attention in detail: contributing/flash-attention.md
      - How the benchmark measures: contributing/benchmark.md
      - How check works: contributing/checker.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      custom_templates: mkdocs_hooks/templates
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            extensions: [mkdocs_hooks/api_objects.py]
            heading_level: 3
            line_length: 76
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - admonition
  - md_in_html
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
extra_css:
  - style/layout.css
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-chtml.js
hooks:
  - mkdocs_hooks/api_pages.py
  - mkdocs_hooks/course.py
