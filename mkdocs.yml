site_name: mmext
site_dir: build/site
strict: true
# So that links work without a server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/api_reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              # A static reader cannot see the arguments that a class inherits from MMEngine.
              warn_missing_types: false
              warn_unknown_params: false
            extensions: [docs/api_reference.py]
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - Getting started:
      - getting_started/install.md
      - getting_started/own_data.md
  - How to:
      - how_to/configs.md
      - how_to/fine_tuning.md
      - how_to/own_parts.md
      - how_to/runs.md
      - how_to/scoring.md
      - how_to/python.md
      - how_to/video.md
      - how_to/debugging.md
      - how_to/faster.md
      - how_to/large_images.md
      - how_to/maps.md
      - how_to/heading.md
      - how_to/dota.md
      - how_to/export.md
      - how_to/model_files.md
      - how_to/mmrotate.md
      - how_to/checking_a_gpu.md
      - how_to/writing_a_hook.md
      - how_to/adding_an_operator.md
  - Reference:
      - reference/commands.md
      - reference/checkpoints.md
      - reference/data.md
      - reference/label_formats.md
      - reference/images.md
      - reference/data_check.md
      - reference/convert.md
      - reference/tiling.md
      - reference/metrics.md
      - reference/exported_file.md
      - reference/models.md
      - reference/convolutions.md
      - reference/acceleration.md
      - reference/cpu_layers.md
      - reference/hooks.md
      - reference/layer_profile.md
      - reference/advice.md
      - reference/model_accuracy.md
      - reference/compare.md
      - reference/records.md
      - reference/report.md
      - reference/operators.md
      - reference/cuda.md
      - reference/build.md
      - reference/ecosystem.md
      - reference/mmcv.md
      - reference/patches.md
      - reference/parity.md
      - reference/recipe.md
      - reference/benchmarks.md
      - reference/public.md
      - reference/code_map.md
  - API:
      - mmext.apis: reference/api/apis.md
      - mmext.ops: reference/api/ops.md
      - mmext.models: reference/api/models.md
      - mmext.structures: reference/api/structures.md
      - mmext.datasets: reference/api/datasets.md
      - mmext.evaluation: reference/api/evaluation.md
      - mmext.visualization: reference/api/visualization.md
      - mmext.engine: reference/api/engine.md
      - mmext.hooks: reference/api/hooks.md
      - mmext.compat: reference/api/compat.md
      - mmext.benchmark: reference/api/benchmark.md
      - mmext.utils: reference/api/utils.md
