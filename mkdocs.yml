site_name: gpu_birch
site_description: One-pass k-means on streams, in bounded memory, on CPU or GPU
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages also work from a local directory
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Tutorials:
      - Cluster text embeddings: tutorial-embeddings.md
      - Cluster a table: tutorial-table.md
  - Guides:
      - Python: python.md
      - Command line: command-line.md
      - Inputs: inputs.md
      - Remote inputs: remote-inputs.md
      - Balanced clusters: balancing.md
      - Curating a dataset: curation.md
      - Recipes: recipes.md
      - Exploring clusters: exploring.md
      - Tracking changes: changes.md
      - GPU: gpu.md
      - Scaling out: scaling-out.md
      - From scikit-learn's Birch: from-scikit-learn.md
  - Background:
      - Algorithm: algorithm.md
      - Benchmarks: benchmarks.md
      - Choosing an algorithm: comparison.md
  - Reference:
      - Python API: reference.md
      - Model file: model-file.md
      - Architecture: architecture.md

theme:
  name: mkdocs
  color_mode: auto
  navigation_depth: 3
  nav_style: dark
  highlightjs: false # It would be loaded from another site.
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
      pygments_style: github-dark
  - pymdownx.superfences
  - toc:
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_options: { warnings: false } # read_chunks documents its **options by name.
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
