import re
import time

from tests.gpu.jobs import Training, places
from tests.gpu.test_layouts import run_config


def test_one_rank_of_four_runs_out_of_memory_and_the_job_ends_with_its_message(device, tmp_path):
    config = run_config(tmp_path, "qwen3_moe", {}, {"tensor": 2, "expert": 4})
    with Training(places(device, 4), config, tmp_path / "run", RANK_OUT_OF_MEMORY="2") as training:
        code, ended = training.wait(), time.time()
    first, *_ = re.split(r"\n(?=error:)", training.output[training.output.index("error:") :])
    assert code == 1 and first.startswith("error: Rank 2 failed."), training.output
    assert re.search("CUDA out of memory|can't allocate memory", first)
    [struck] = tmp_path.glob("*/struck")
    seconds = ended - float(struck.read_text())
    print(f"The job ended {seconds:.1f} s after the error.")
    assert seconds < 30
