# The loaders of spoken_digits.py. Point `root` at your recordings.
imports: [spoken_digits.py]
source: {type: spoken_digits, root: ../../shared/data/audio/spoken_digits}
splits:
  train: {fraction: 0.8, shuffle: true}
  validation: {fraction: 0.2}
