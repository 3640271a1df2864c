from scripts.bench import chaos


def test_a_run_in_a_bucket_outlasts_kills_and_503s():
    assert chaos.main(["--bucket", "--kills", "2"]) == 0
