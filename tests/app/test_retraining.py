"""Runs the commands of docs/retraining.md, on a tiny network."""

import re
import shlex

from alexserve.manifest import read_manifest
from tests.support.class_folders import TINTS, recipe_file, tinted, write_classes
from tests.support.processes import ALEXSERVE, ROOT, eventually, run, serving


def test_the_documented_loop(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/retraining.md").read_text(), re.DOTALL)
    train, link, serve, upload, take_away, retrain, compare, roll_out = "".join(blocks).splitlines()
    write_classes(tmp_path / "photos", 50)
    tinted("sky", 999).save(tmp_path / "new.jpg")

    def shell(line):
        done = run("-c", re.sub("^alexserve", shlex.join(ALEXSERVE), line), command=["sh"], cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    shell(f"{train} --epochs 1 --recipe {recipe_file(tmp_path)}")  # after one epoch, it is unsure of everything
    shell(link)
    with serving(*shlex.split(serve)[2:], "--capture-below=1", cwd=tmp_path) as server:
        old = read_manifest(tmp_path / "runs/v1")
        assert old.version in shell(f"{upload.replace('http://127.0.0.1:8000', server.url)} --noproxy '*'")
        eventually(lambda: server.metric("alexserve_captures_total", outcome="saved"))
        shell(take_away)
        [image] = tmp_path.glob("corrected/*/*.jpg")
        (right_folder := tmp_path / "corrected" / min(TINTS.keys() - {image.parent.name})).mkdir()
        image.rename(right_folder / image.name)

        shell(f"{retrain} --epochs 1")
        new = read_manifest(tmp_path / "runs/v2")
        assert new.calibration.pictures == old.calibration.pictures
        assert new.provenance["training_pictures"] == old.provenance["training_pictures"] + 1
        assert "v1" in shell(compare)
        shell(roll_out)
        eventually(lambda: server.http.get("/v1/models").json()["models"][0]["version"] == new.version != old.version)
