"""Replica exchange, and the folder that it resumes from."""

import json

import jax
import numpy as np
import pytest

import flows
from flows.molecules import read_trajectory, simulate, simulation
from flows.molecules.force_field import BOLTZMANN
from flows.molecules.replica_exchange import ReplicaExchange, acceptance, round_trips
from tests.molecules.samples import WATER, water
from train.simulate import main

BRIEF = {"nanoseconds": 0.002, "equilibration": 0.001, "replicas": 3}


def test_the_coldest_replica_has_the_energy_of_its_own_temperature(tmp_path):
    target = water(250.0)
    found = simulate(
        target, tmp_path, nanoseconds=0.25, equilibration=0.01, hottest=1500, replicas=3
    )
    energies = jax.vmap(target.energy)(read_trajectory(tmp_path, target)) / (BOLTZMANN * 250)
    # Each of three harmonic terms holds half of kT.
    assert energies.mean() == pytest.approx(1.5, abs=0.3)
    assert found["frames"] == 2500 and found["round_trips"] > 50
    assert all(0.3 < share < 0.65 for share in found["acceptance"])


def test_swaps_and_round_trips_are_counted():
    visits = np.array([[0, 1, 2], [1, 0, 2], [1, 2, 0], [2, 1, 0], [2, 1, 0]])
    assert acceptance(visits) == [1.0, 0.5] and round_trips(visits) == 1


def test_an_interrupted_simulation_resumes_to_the_same_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "SEGMENT_FRAMES", 7)
    target, run, starts = water(300.0), ReplicaExchange.run, []

    def interrupted(self, replicas, first, *rest):
        starts.append(first)
        if len(starts) == 3:
            raise KeyboardInterrupt
        return run(self, replicas, first, *rest)

    simulate(target, tmp_path / "whole", **BRIEF)
    monkeypatch.setattr(ReplicaExchange, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        simulate(target, tmp_path / "cut", **BRIEF)
    simulate(target, tmp_path / "cut", **BRIEF)
    assert starts == [0, 7, 14, 14, 21, 28]
    whole = read_trajectory(tmp_path / "whole", target)
    np.testing.assert_array_equal(read_trajectory(tmp_path / "cut", target), whole)

    assert simulate(target, tmp_path / "cut", **BRIEF | {"nanoseconds": 0.003})["frames"] == 30
    assert simulate(target, tmp_path / "cut", **BRIEF)["frames"] == 30
    np.testing.assert_array_equal(read_trajectory(tmp_path / "cut", target)[:20], whole)


def test_the_command_leaves_other_settings_and_other_files_alone(tmp_path, capsys):
    (tmp_path / "water.pdb").write_text(WATER)
    line = [f"--pdb={tmp_path}/water.pdb", "--force_field=tip3p.xml", "--nanoseconds=0.001"]
    line += ["--equilibration=0", f"--out={tmp_path}/run"]
    assert main(line) == 0
    assert json.loads(capsys.readouterr().out)["frames"] == 10
    assert main([*line, "--temperature=310"]) == 2
    assert "other settings: temperature" in capsys.readouterr().err
    with pytest.raises(flows.InputError, match="another temperature than the target"):
        read_trajectory(tmp_path / "run", water(310.0))
    (tmp_path / "trajectory.dcd").write_text("mine")
    with pytest.raises(flows.InputError, match="another program"):
        simulate(water(300.0), tmp_path, **BRIEF)
    assert (tmp_path / "trajectory.dcd").read_text() == "mine"
