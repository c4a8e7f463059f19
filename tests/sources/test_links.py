import hashlib

import pytest

from export_pipeline.config.loading import settings_from
from export_pipeline.plan.inputs import Inputs
from export_pipeline.transforms.errors import Refused
from tests.pipeline.project import write

FILES = {
    "saved_model.pb": "\x12\x09words.txt",
    "variables/variables.index": "index",
    "assets/words.txt": "a",
    "assets.extra/card.md": "card",
}


def planned(folder):
    inputs = Inputs(settings_from({"name": "m", "source": folder}, "/"))
    return inputs.local_files(inputs.records)


@pytest.mark.parametrize("link", ["assets/more", "assets.extra/docs", "assets.extra/export.json"])
@pytest.mark.parametrize("target", ["home", "home/notes"])
def test_a_link_out_of_the_model_is_refused(tmp_path, link, target):
    write(tmp_path, {"home/notes": "private"})
    (write(tmp_path / "model", FILES) / link).symlink_to(tmp_path / target)

    with pytest.raises(Refused, match=f"{link}.* no part of the model"):
        planned(tmp_path / "model")


@pytest.mark.parametrize("place", ["real/{name}", "blobs/{flat}", "annex/{digest}/{digest}"])
def test_a_model_may_be_made_of_links(tmp_path, place):
    for name, text in FILES.items():
        digest = hashlib.sha256(text.encode()).hexdigest()
        real = place.format(name=name, flat=digest[:4], digest=digest)
        write(tmp_path, {real: text})
        (link := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / real)

    assert len(planned(tmp_path / "model")) == len(FILES)


def test_an_asset_that_the_graph_names_may_lie_anywhere(tmp_path):
    asset = write(tmp_path / "model", FILES) / "assets/words.txt"
    asset.symlink_to(asset.rename(tmp_path / "shared.txt"))

    assert asset in planned(tmp_path / "model")
