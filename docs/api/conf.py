"""Sphinx settings for the API reference, which ``make docs`` builds from the docstrings."""

import inspect

project = "pyro-genuq"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# What a user calls on the public classes. Their other methods serve fit and the solvers.
PUBLIC = {
    *("model", "guide", "forward", "normalize", "set_spread", "generated_weights"),
    *("sample", "predict", "probability", "sample_weights", "sample_operator"),
    *("sample_parameters", "log_score", "patchwork"),
    *("interval", "band", "quantile", "aleatoric", "from_draws"),
    *("loss", "loss_and_grads", "differentiable_loss", "covariance_matrix", "entropy"),
    *("contains", "interior", "grid", "fit_basis", "at"),
}


def is_hidden(app, what, name, member, skip, options):
    """Show the names in each ``__all__``, and on classes those of our own in ``PUBLIC``."""
    if what == "module":
        return skip or inspect.ismodule(member)
    home = getattr(getattr(member, "fget", member), "__module__", None) or ""
    solver_hook = name == "at" and home.startswith("pyro_genuq.solvers")
    return skip or solver_hook or name not in PUBLIC or not home.startswith("pyro_genuq")


def setup(app):
    app.connect("autodoc-skip-member", is_hidden)
