# docs/contributing/checks.md says how to build the site.
site_name: iterstate
site_description: Input pipelines that resume exactly
docs_dir: ..
site_dir: ../../site
use_directory_urls: false  # So the built pages can be opened without a server.
exclude_docs: |
  /site/
  __pycache__/
watch: [../../iterstate]
hooks: [source_pages.py]

theme:
  name: material
  font: false  # The site makes no request to another host.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # This makes the same anchors as GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            extensions: [docstrings.py, griffe_inherited_docstrings]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - start/tutorial.md
      - start/concepts.md
  - Guides:
      - guides/existing-script.md
      - guides/pretraining.md
      - guides/fine-tuning.md
      - guides/images-and-speech.md
      - guides/tables.md
      - guides/many-ranks.md
      - guides/checkpoints.md
      - guides/frameworks.md
      - guides/changing-a-run.md
      - guides/loss-spike.md
      - guides/speed.md
      - guides/testing.md
      - guides/audit.md
      - Example scripts: source/docs/examples.md
  - Reference:
      - API:
          - reference/api/pipeline.md
          - reference/api/sources.md
          - reference/api/readers.md
          - reference/api/iterator.md
          - reference/api/saver.md
          - reference/api/testing.md
          - reference/api/integrations.md
          - reference/api/errors.md
          - reference/api/extending.md
      - Pipelines:
          - reference/stages.md
          - reference/shuffling.md
          - reference/splitting.md
          - reference/sampling.md
          - reference/readers.md
          - reference/text-files.md
          - reference/buckets.md
          - reference/dynamic-batches.md
          - reference/language-models.md
          - reference/packing-and-mixing.md
          - reference/state.md
          - reference/changing.md
          - reference/monitoring.md
          - reference/testing.md
          - reference/audit.md
          - reference/writing-a-stage.md
      - Training runs:
          - reference/saver.md
          - reference/items.md
          - reference/evaluating.md
          - reference/ledger.md
          - reference/ranks.md
          - reference/scaling-out.md
          - reference/sharded.md
          - reference/dataloader.md
          - reference/trainers.md
          - reference/replay.md
      - reference/command-line.md
      - reference/other-loaders.md
      - reference/limits.md
      - reference/format.md
      - performance.md
      - changelog.md
  - Contributing:
      - contributing/architecture.md
      - contributing/hooks.md
      - contributing/checks.md
