site_name: minilow
site_dir: build/docs
use_directory_urls: false  # so that the pages open from disk
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [style.css]
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /mnist_sample.md
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # one entry may describe two arguments
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Guide:
      - getting-started.md
      - quantizing.md
      - language-models.md
      - layers.md
      - integers.md
      - formats.md
      - recurrent.md
      - numerics.md
      - training.md
      - networks.md
      - data.md
      - gpu.md
      - importing.md
      - deployment.md
      - runtime.md
      - hardware.md
      - fpga.md
      - command-line.md
      - extending.md
      - chainer.md
      - architecture.md
      - benchmarks.md
  - API reference:  # docs/hooks.py writes a page for each public module, and each needs its line here
      - reference/index.md
      - reference/minilow.md
      - reference/minilow.function_hooks.md
      - reference/minilow.functions.md
      - reference/minilow.links.md
      - reference/minilow.models.md
      - reference/minilow.quantizers.md
      - reference/minilow.initializers.md
      - reference/minilow.optimizers.md
      - reference/minilow.optimizer_hooks.md
      - reference/minilow.training.md
      - reference/minilow.training.extensions.md
      - reference/minilow.training.triggers.md
      - reference/minilow.training.updaters.md
      - reference/minilow.datasets.md
      - reference/minilow.iterators.md
      - reference/minilow.serializers.md
      - reference/minilow.distributed.md
      - reference/minilow.inference.md
      - reference/minilow.kernels.md
      - reference/minilow.cuda.md
      - reference/minilow.random.md
      - reference/minilow.gradient_check.md
      - reference/minilow.utils.md
      - reference/minilow.utils.conv.md
      - reference/minilow.utils.type_check.md
