from tests.private_names.test_present import check_features
from tests.support.children import on_stacks


@on_stacks("lightning")
def test_each_name_in_the_tables_exists(stack):
    check_features(["frameworks", "torch_engine", "xla_engine"], "on torch_xla")
