"""Checks inside MindSpore's graphs, with no edit to the model.

`rewriting` edits each function's syntax tree on its way to the compiler, so that a fragile call goes through `calls`.
Once the compiler knows that call's shapes (`asking`), `lowering` turns the bounds of its binding into graph ops. Those
replace a bad value and note it in the graph's `record`, which the host reads after the run (`running`). `holding` keeps
a bad step from the weights.
"""
