def test_the_demo_plans_thousands_of_functions_and_beats_both_baselines(cli):
    result = cli("demo", "--json").result
    shuffled, grouped, planned = (row["step_efficiency"] for row in result["comparison"].values())
    assert result["samples"] > 5000
    assert shuffled < grouped < 0.9 < planned
