site_name: Pallas Lab
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [admonition]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Checking a kernel:
      - simulator.md
      - findings.md
      - debugger.md
      - verifying.md
      - exploring.md
      - ci.md
      - sparsecore.md
      - primitives.md
  - Making it fast:
      - lint.md
      - compiler.md
      - timing.md
  - Many chips:
      - topologies.md
      - shardings.md
      - running.md
      - launching.md
      - transfers.md
  - Reference:
      - api.md
      - saved-runs.md
      - limits.md
      - architecture.md
      - contributing.md
