site_name: traitcast
site_description: Predict traits from genotypes
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false  # the default fonts are remote
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - cyclopts
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/hooks.py]
            filters: ["!^_", "!^(set_fitted_model|fit_model|fit_models|fit_predictor|use_resources|get_settings)$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - install.md
  - Guides:
      - guides/breeding.md
      - guides/risk-score.md
      - guides/biobank.md
      - guides/migrating.md
  - Jobs:
      - fitting.md
      - several-traits.md
      - records.md
      - polygenic-scores.md
      - ancestries.md
      - scoring.md
      - evaluating.md
      - qc-gwas.md
      - imputation.md
      - twas.md
      - large-data.md
      - clusters.md
  - Methods:
      - methods.md
      - auto.md
      - learners.md
      - accuracy.md
  - Formats:
      - genotypes.md
      - tables.md
      - summary-statistics.md
  - Reference:
      - commands.md
      - api.md
      - limits.md
      - performance.md
      - architecture.md
