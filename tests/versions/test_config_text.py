import pytest
from google.protobuf import text_format

from export_pipeline.versions.config_text import rewritten
from export_pipeline.versions.serving_config import add_entry, pin
from export_pipeline.versions.serving_entries import parse


def edited(text):
    config = parse(text.encode(), "")
    for entry in list(config.model_config_list.config):
        if entry.name == "gone":
            config.model_config_list.config.remove(entry)
        elif entry.name == "a":
            entry.base_path = "/out/a"
            entry.version_labels.update(canary=3, next=4)
            pin(entry, [])
    add_entry(config, "new", "/out/new")
    result = rewritten(text, config, "/out")
    assert text_format.Parse(result, type(config)()) == config
    return result


def test_only_what_changes_is_touched():
    before = """\
# Owned by search.
model_config_list {
  config {
    name: 'a'   # it's ours
    base_path: '/old/a'
    model_version_policy { specific {
      versions: 1  # see ticket 7
    } }
    version_labels { key: 'stable' value: 1 }  # approved
    version_labels { key: 'canary' value: 2 }  # on trial
  }
  config { name: 'gone'
    base_path: '/out/gone' }
}
"""
    after = """\
# Owned by search.
model_config_list {
  config {
    name: 'a'   # it's ours
    # base_path: '/old/a'
    base_path: "/out/a"
    # see ticket 7
    model_version_policy { specific { versions: 1 versions: 3 versions: 4 } }
    version_labels { key: 'stable' value: 1 }  # approved
    version_labels { key: "canary" value: 3 }  # on trial
    version_labels { key: "next" value: 4 }
  }
  # config { name: 'gone'
#     base_path: '/out/gone' }

  config {
    name: "new"
    base_path: "/out/new"
    model_platform: "tensorflow"
  }
}
"""
    assert edited(before) == after


@pytest.mark.parametrize(
    ("text", "in_place"),
    [
        ("# why", True),
        ("# why\nmodel_config_list{}", True),
        ("model_config_list: < config: < name: 'a', base_path: '/o' \"/a\"; >, # why\r\n >", True),
        ("model_config_list { config { name: '# } \\' {' } config { name: 'gone' }, } # why", True),
        ("model_config_list { config { name: 'a' model_type: TENSORFLOW # why\n} }", True),
        ("model_config_list { config: [{ name: 'a' }, # why\n { name: 'gone' }] }", False),
    ],
)
def test_every_form_of_the_syntax_keeps_its_comments(text, in_place):
    result = edited(text)
    assert result.count("# why") == 1
    assert result.count("model_config_list") == (1 if in_place else 2)
