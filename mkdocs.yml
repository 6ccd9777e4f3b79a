site_name: tensorkeep
site_description: Fast, safe storage and checkpoints for machine-learning jobs
# `make docs` links the README, docs and examples into this folder, so that relative links lead to
# the same place on the site as in the repository.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
exclude_docs: __pycache__/
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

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
          paths: [python]
          options:
            # The extension module is described by its stub.
            allow_inspection: false
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - tensorkeep: README.md
  - Guides:
      - docs/guides/replace-torch.md
      - docs/guides/resume.md
      - docs/guides/trainers.md
      - docs/guides/buckets.md
      - docs/guides/deltas.md
      - docs/guides/editing.md
      - docs/guides/inspecting.md
      - docs/guides/shared-memory.md
      - docs/guides/transforms.md
  - Reference:
      - docs/checkpoints.md
      - docs/command-line.md
      - docs/migrating.md
      - docs/training.md
      - docs/loader.md
      - docs/distributed.md
      - docs/transformers.md
      - docs/buckets.md
      - docs/deltas.md
      - docs/transforms.md
      - docs/storage.md
      - docs/storage-differences.md
      - docs/cuda.md
      - docs/kernels.md
      - docs/metrics.md
  - API:
      - docs/api/checkpoints.md
      - docs/api/checkpointer.md
      - docs/api/data.md
      - docs/api/adapters.md
      - docs/api/transforms.md
      - docs/api/storage.md
      - docs/api/metrics.md
      - docs/api/errors.md
  - Formats:
      - docs/sharded-formats.md
      - docs/tk-format.md
  - The project:
      - docs/guarantees.md
      - docs/performance.md
      - docs/architecture.md
