site_name: mslfun
site_description: Optimizers for TensorFlow and Keras that find their own step size

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/griffe_extension.py]
            # Griffe cannot see the `__init__` that attrs generates.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Getting started: index.md
  - Choosing an optimizer: choosing.md
  - Guides:
      - Keras: keras.md
      - Saving and resuming: saving.md
      - Weight averaging: averaging.md
      - The functional API: functional.md
      - minimize: minimize.md
      - Extending mslfun: extending.md
      - Tutorials: tutorials.md
  - Algorithms:
      - The MSL framework: algorithms/paper.md
      - The default rule: algorithms/default-rule.md
      - SOAP: algorithms/soap.md
      - BFGS: algorithms/bfgs.md
  - Benchmarks:
      - Quality: benchmarks/quality.md
      - Results by task: benchmarks/tasks.md
      - Speed: benchmarks/speed.md
      - Time to loss: benchmarks/time-to-loss.md
      - GPU: benchmarks/gpu.md
      - Smooth problems: benchmarks/smooth.md
      - Reproducing the paper: benchmarks/reproduction.md
  - API reference:
      - Keras optimizers: reference/keras.md
      - Functional API: reference/functional.md
      - Components: reference/components.md
      - mslfun.extend: reference/extend.md
      - mslfun.paper: reference/paper.md
      - mslfun.problems: reference/problems.md
      - mslfun.plot: reference/plot.md
