# Makes the release archive, and tries a release as a user would.
channels: [conda-forge]
dependencies:
  - patchelf=0.19
  - python=3.12
