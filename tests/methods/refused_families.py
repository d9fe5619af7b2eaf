"""The table of which methods are refused on which model families. Every other pair must train.

It is stated, and not derived from the methods' declarations, so that a wrong declaration fails a test.
"""

from tests.support.tiny import FAMILIES

#: The words that the refusal must hold, the families, and the methods that are refused on them.
_TABLE = [
    (
        "cannot find the linear layers of {family} models",
        "albert",
        "adalora adamix adapter attempt bitfit cosine-moe dynmoe fedtt fedtt-plus+head ffa-lora floater "
        "int8-vectorwise la-lora lora lora+head lora+prompted lora+smart lora+star mezo+lora mixda mpt "
        "mpt-source muppet peft pemt pemt-source prompt-tuning psq q-bert q8bert quick r3f rolora smart "
        "spot star",
    ),
    (
        "needs a model whose attention scores gluetune can reach",
        "deberta-v2 mpnet t5 bart albert opt",
        "asa layer-cut realformer tinybert",
    ),
    (
        "takes no prompts|is no language model",
        "bart",
        "agzo conmezo full+prompted fzoo hizoo icl lora+prompted lozo lozo-m mezo mezo+lora mixda zero-shot",
    ),
    (
        "needs an encoder that gluetune packs",
        "gpt2 llama qwen2 qwen3 opt t5 bart deberta-v2 mpnet",
        "dualcl lm-cppf",
    ),
    ("cannot be combined with {family}", "t5 bart", "heinsen-matrices heinsen-vectors"),
    ("needs one of the small models", " ".join(FAMILIES), "stm towe"),
]

#: By method and family, a pattern that the refusal matches.
REFUSALS = {
    (method, family): words.format(family=family)
    for words, families, methods in _TABLE
    for family in families.split()
    for method in methods.split()
}
