# conda env create -f environment.yml && conda activate aliasfree
name: aliasfree
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - cxx-compiler  # For the CPU kernels. A GPU needs no compiler and no CUDA toolkit.
  - pip
  - pip:
      - -e .
