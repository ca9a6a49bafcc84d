# The trainers that `./dev bench --device cuda` compares with, which conda-forge does not all have.
channels: [conda-forge]
dependencies:
  - pip
  - python=3.12
  - pip:
      - liger-kernel==0.8.7
      - torch==2.11.0
      - torchao==0.17.0
      - torchtitan==0.2.2
      - transformers==5.17.0
