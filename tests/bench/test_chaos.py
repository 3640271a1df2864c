from scripts.bench import chaos


def test_a_run_in_a_bucket_outlasts_kills_faults_and_refused_jobs():
    assert chaos.main(["--bucket", "--kills", "2", "--outage", "1"]) == 0
