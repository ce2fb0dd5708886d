site_name: tapeflow
site_dir: build/site
theme: readthedocs
strict: true
validation:
  anchors: warn
hooks: [tools/mkdocs_pages.py]

# The hook adds the reference at the end.
nav:
  - index.md
  - tutorial.md
  - Transforms: [derivatives.md, singular-points.md, sparse-derivatives.md, implicit.md, taylor.md, curvature.md, kfac.md, privacy.md, function.md, control-flow.md, graph-mode.md]
  - Ops: [numbers.md, arrays.md, sparse.md, linalg.md, random.md, images.md]
  - Models: [keras.md, models.md, data.md, checkpoints.md, export.md]
  - Running: [state.md, devices.md, distribute.md, shapes.md, performance.md, benchmarks.md, reliability.md]
  - Project: [CHANGELOG.md, differences.md, architecture.md, CONTRIBUTING.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [tools/griffe_live.py]
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
