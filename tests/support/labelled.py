"""A job that labels its steps and regions, on a supplied clock."""

import nccl_prof
from programs import execute, job_command

LOADED = {"NCCL_PROFILER_PLUGIN": nccl_prof.plugin_path()}
LATE_RANK, FIRST_LATE_STEP, N_STEPS = 2, 10, 30


def run_labelled(source, folder, **settings):
    env = {f"NCCL_PROF_{name.upper()}": value for name, value in settings.items()}
    done = execute(job_command(source), env={"NCCL_PROF_DIR": folder, **LOADED, **env})
    assert done.returncode == 0, done.stderr
    return done


def training(folder, name="dp", host="node", regions=("forward", "backward"), first_label=0):
    """Four ranks, each step an AllReduce in each region. One rank comes 2 ms late to the second."""
    source = f"""
        import nccl_prof
        plugin = Plugin(PLUGIN, 5)
        for rank in range(4):
            set_clock(0)
            process = plugin.add_process(source="test", host={host!r}, run_id="r", pid=100 + rank)
            plugin.play(process, rank)
            context, now = plugin.init(7, {name!r}, 1, 4, rank), 0
            for step in range({N_STEPS}):
                nccl_prof.step({first_label} + step)
                for place, region in enumerate({regions!r}):
                    late = 2_000_000 * (place == 1 and step >= {FIRST_LATE_STEP})
                    own = late * (rank == {LATE_RANK})
                    seq = 2 * step + place + 1
                    with nccl_prof.region(region):
                        plugin.drive(
                            context, 1, 2, first_seq=seq, rank=rank, count=1 << 18,
                            period_ns=(now + 1_000_000 + own) // seq,  # It calls at seq × this.
                            duration_ns=300_000 + late - own,
                        )
                    now += 1_300_000 + late
            set_clock(now + 1_000_000)
            plugin.finalize(context)
            assert plugin.flush(process, True) == 0
        """
    run_labelled(source, folder)
    return nccl_prof.open(folder)
