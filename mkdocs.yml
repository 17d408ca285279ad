site_name: genloader
site_description: Feed Keras from NumPy, SciPy and OpenCV code that runs in parallel worker processes
use_directory_urls: false  # so that site/index.html works without a server

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network; Pygments colours the code instead

nav:
  - Start:
      - index.md
      - concepts.md
      - migrating.md
  - Guide:
      - writing.md
      - workers.md
      - stream.md
      - backends.md
      - order.md
      - lengths.md
      - adapting.md
      - cache.md
      - resuming.md
      - serving.md
      - blocks.md
      - performance.md
      - scaling.md
      - cookbook.md
      - examples.md
  - Reference:
      - sources.md
      - files.md
      - reading.md
      - transforms.md
      - fields.md
      - config.md
      - cli.md
      - api.md
      - troubleshooting.md
      - limits.md
      - formats.md
  - Contributing:
      - architecture.md

exclude_docs: docstrings.txt  # api.md includes it

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            filters: ["!^_"]
