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
            heading_level: 4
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
  - concepts.md
  - Data:
      - files.md
      - chat.md
      - omni.md
      - prepare.md
  - Runs:
      - recipes.md
      - selection.md
      - packing.md
      - training.md
      - resume.md
  - Your own trainer:
      - model.md
      - trainers.md
  - Reference:
      - benchmarks.md
      - scale.md
      - extending.md
      - api.md
      - architecture.md
