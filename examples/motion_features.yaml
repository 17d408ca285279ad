# The loaders of motion_features.py. Point `root` at your recordings.
imports: [motion_features.py]
source: {type: signal_folder, root: ../../shared/data/signals}
transforms:
  - {type: window, size: 128, shift: 32}
  - type: features
    features: [std, iqr, skew, kurtosis, {import: motion_features.band_powers}]
split_by:
  group: {import: motion_features.person}
splits:
  train: {fraction: 0.7, shuffle: true}
  validation: {fraction: 0.3}
