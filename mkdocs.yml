site_name: hyper_parallel
site_description: Packed, balanced, exactly resumable training batches
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a disk

theme:
  name: readthedocs
  highlightjs: false  # it would come from another host; Pygments colours the code here instead
  navigation_depth: 2
extra_css: [site/extra.css]
exclude_docs: site/*.py
hooks: [docs/site/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and import nothing
            extensions: ["docs/site/hooks.py:OwnProperties"]
            docstring_style: null
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            line_length: 100
            show_signature_annotations: true
            merge_init_into_class: true
            members: false  # but for those that api.md names
            filters: ["!^_"]

nav:
  - index.md
  - Guides:
      - guides/fine_tune.md
      - guides/pretrain.md
      - guides/own_trainer.md
  - Basics:
      - concepts.md
      - config.md
      - training.md
      - resume.md
  - Data:
      - files.md
      - chat.md
      - preference.md
      - prepare.md
      - tokens.md
      - streams.md
      - omni.md
      - storage.md
  - Runs:
      - recipes.md
      - packing.md
      - planning.md
      - debugging.md
      - faults.md
      - clusters.md
  - Your own trainer:
      - model.md
      - trainers.md
      - post_training.md
      - parallel.md
      - megatron.md
  - Measurements:
      - benchmarks.md
      - scale.md
  - Programming:
      - extending.md
      - api.md
      - architecture.md
