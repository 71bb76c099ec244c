site_name: flows
site_description: Normalizing flows in JAX
use_directory_urls: false  # The built pages then open without a server.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav: /repository/

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search

nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - concepts.md
      - from-ml-tarflow.md
      - importing.md
  - Guides:
      - Images: images.md
      - Arrays and pairs: arrays.md
      - Large data sets: prepare.md
      - tables.md
      - table-files.md
      - training.md
      - fine-tuning.md
      - Evaluation: evaluation.md
      - FID: fid.md
      - Sweeps: sweeps.md
      - Uses of a flow: uses.md
      - Export: export.md
      - Scaling: scaling.md
      - performance.md
      - Science: science.md
      - Many modes: samplers.md
      - molecules.md
      - inference.md
      - Your own JAX program: jax.md
      - troubleshooting.md
  - Models:
      - Overview: models.md
      - transformers.md
      - pyramid.md
      - flow-matching.md
      - multiscale.md
      - vector.md
      - physics.md
      - tabular.md
  - Extend:
      - Extension points: extending.md
      - add-a-paper.md
      - code-tour.md
      - architecture.md
  - Reference:
      - API: api.md
      - flags.md
      - Published settings: published.md
  - results.md
  - results-arrays.md
  - results-inference.md
  - results-physics.md
