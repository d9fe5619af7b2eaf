ARMS = """
[arms.borrowed]
model = "cnn"
vectors.source = "./bert"

[arms.read]
method = "logic-rules"
cnn.filters = 4
vectors.source = "./vectors.txt"

[arms.learned]
method = "towe"
"""


def test_a_study_of_small_models_prepares_only_the_model_that_lends_its_vectors(cli, home):
    (home / "vectors.txt").write_text("good 1 2\nbad 2 1\n")
    (file := home / "study.toml").write_text(f'format = 1\ntasks = ["reviews.jsonl"]\nseeds = [1]\n{ARMS}')
    status, result = cli("study", file, "--out", home / "out", "--prepare")
    assert (status, result["prepared"][1:]) == (0, [str(home / "bert")])
