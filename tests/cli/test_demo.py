from evenbatch.cli import _demo


def test_the_demo_plans_thousands_of_functions_and_trains_on_some_both_ways(cli, monkeypatch):
    monkeypatch.setattr(_demo, "_TRAINED_ON", 24)
    result = cli("demo", "--json").result
    shuffled, grouped, planned = (row["step_efficiency"] for row in result["comparison"].values())
    assert result["samples"] > 5000
    assert shuffled < grouped < 0.9 < planned
    raced = result["training"]
    assert raced["predicted_speed_up"] > 1
    assert max(raced["shuffled"]["loss"], raced["evenbatch"]["loss"]) < 5  # an untrained model's is ln 257
