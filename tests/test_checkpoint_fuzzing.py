import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space in Linux's way")
def test_mutated_file_loads_or_raises_user_error(tmp_path):
    from fuzzing import create_corpus, run_case

    corpus = create_corpus(path := tmp_path / "case", with_diffusion=False)
    for seed in range(72):
        run_case(corpus, seed, path)
