- id: dscd
  name: dscd
  description: Find the places where a document contradicts itself.
  language: python
  entry: dscd check --force-exclude
  # File names follow the arguments. End your own `args` with `--` too, so that no name is read as an option.
  args: [--]
  files: '(?i)\.(md|markdown|mdown|mkd|te?xt|x?html|htm|pdf|docx)$'
  exclude: '(^|/)((requirements|constraints)[^/]*|requirements/[^/]*|CMakeLists|robots)\.txt$'  # not prose
  require_serial: true  # each process would load the models again
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: 3.2.0
