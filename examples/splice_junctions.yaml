# The loaders of splice_junctions.py. Point `path` at your table.
imports: [splice_junctions.py]
source: {type: sequences, path: ../../shared/data/genomics/splice_junctions.csv}
transforms:
  - {type: encode_bases, length: 60}
split_by: {group: sequence}
splits:
  train: {fraction: 0.8, shuffle: true}
  validation: {fraction: 0.2}
