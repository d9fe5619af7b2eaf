"""The names by which options such as `lora.sites` choose linear layers, in every model family alike."""

from typing import Annotated, Any, Literal, get_args

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from gluetune.recipes.spec import Several

LinearSite = Literal["query", "key", "value", "attention_out", "ffn_in", "ffn_gate", "ffn_out"]

# These are each site's module names in transformers, which users know from peft's `target_modules`.
_MODULE_NAMES = {
    "query": "q q_proj q_lin query_proj c_attn wqkv",
    "key": "k k_proj k_lin key_proj c_attn wqkv",
    "value": "v v_proj v_lin value_proj c_attn wqkv",
    "attention_out": "o o_proj out_proj out_lin c_proj dense wo",
    "ffn_in": "up_proj fc1 lin1 c_fc wi wi_1 dense",
    "ffn_gate": "gate_proj wi_0",
    "ffn_out": "down_proj fc2 lin2 c_proj dense wo",
}


def _explain_unknown_sites(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate a list of sites. A refusal lists the valid ones, and translates Hugging Face module names."""
    try:
        return validate(value)
    except ValidationError as error:
        unknown = [str(fault["input"]) for fault in error.errors() if fault["type"] == "literal_error"]
        if not unknown:
            raise
    reason = f"the valid sites are {', '.join(get_args(LinearSite))}"
    for name in dict.fromkeys(unknown):
        module = name.rpartition(".")[2].lower()
        if sites := [site for site, modules in _MODULE_NAMES.items() if module in (site, *modules.split())]:
            reason += f". The layer {name} corresponds to {' or '.join(sites)}"
    raise ValueError(reason)


#: The type of an option that names one or more sites.
LinearSites = Annotated[Several[LinearSite], WrapValidator(_explain_unknown_sites)]
