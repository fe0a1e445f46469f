"""Times `read_model` and `write_model` for each format beside PlayCanvas's splat-transform. Linux only.

Each measurement is a separate process on one core, and excludes imports. Reading decodes a file into arrays. Writing
encodes arrays into a file, and includes fsync.
"""

import argparse
import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import print_table

from gs_addons.model_io.formats import FORMATS, SPZ, read_model, write_model
from gs_addons.model_io.ply import write_ply

CLOCKS = "cpu", "user", "wall"  # cpu is user plus system time
BYTES_PER_GAUSSIAN = 59 * 4
MAX_REPEATED_SECONDS = 2  # shorter operations report the median of three runs
_REFERENCE_SCRIPT = """
import fs from 'node:fs';
import * as st from '@playcanvas/splat-transform';
const [input, output] = process.argv.slice(1);
const createSource = async (name) => {
    const file = fs.openSync(name), size = fs.fstatSync(file).size;
    const read = (position = 0, end = size) => Object.assign(new st.ReadStream(end - position), {
        pull: async (target) => {
            const length = fs.readSync(file, target, 0, Math.min(target.length, end - position, 2 ** 30), position);
            position += length;
            return length;
        }
    });
    return { size, seekable: true, read, close() {} };
};
const createWriter = async (name) => {
    const file = fs.openSync(name, 'w');
    return { bytesWritten: 0, write: (data) => fs.writeFileSync(file, data), close: () => fs.fsyncSync(file) };
};
const measure = async (action) => {
    const start = performance.now(), usage = process.cpuUsage(), result = await action();
    const { user, system } = process.cpuUsage(usage);
    const wall = (performance.now() - start) / 1e3;
    console.log(JSON.stringify({ cpu: (user + system) / 1e6, user: user / 1e6, wall }));
    return result;
};
const pool = st.createChunkDataPool();
const inputFormat = st.getInputFormat(input);
const dataTable = await measure(async () => {
    const [source] = await st.readFile({ filename: input, inputFormat, fileSystem: { createSource } });
    return st.materializeToDataTable(source, pool);
});
if (output) {
    const outputFormat = st.getOutputFormat(output, {});
    const write = { 'compressed-ply': st.writeCompressedPly, 'spz': st.writeSpz }[outputFormat] ?? st.writeSource;
    const source = st.dataTableToChunkSource(dataTable, pool.chunkSize);
    const options = { filename: output, outputFormat, dataTable, source, pool, options: {} };
    await measure(() => write(options, { createWriter }));
}
process.exit();
"""


def create_values(count):
    """Unsorted Gaussians of SH degree 3, with the heavy tails and correlations of a trained outdoor scene."""
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(*shape, generator=generator)

    clusters = torch.randint(2000, [count], generator=generator)
    centers = sample_normal(2000, 3) * (1 + 0.7 * sample_normal(2000, 1)).exp()
    sh_rest = 0.9 * sample_normal(count, 15, 1) + 0.4 * sample_normal(count, 15, 3)
    return {
        "xyz": centers[clusters] + sample_normal(count, 3) * torch.tensor([0.2, 0.05, 0.2]),
        "f_dc": 0.6 * sample_normal(2000, 1, 3)[clusters] + sample_normal(count, 1, 1) + sample_normal(count, 1, 3) / 5,
        "f_rest": sh_rest.mul_(0.04 * (0.6 * sample_normal(count, 1, 1)).exp()),
        "opacity": 3 * sample_normal(count, 1) - 1,
        "scaling": sample_normal(count, 1) + sample_normal(count, 3) - 5,
        "rotation": torch.tensor([0.9, 0, 0, 0]) + 0.2 * sample_normal(count, 4),
    }


def measure_in_process(input_path, output_path=None):
    """Prints one line for reading, and one for writing. The peak memory includes the model, and excludes imports."""

    def read_status(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def measure_action(action):
        wall, cpu, user = time.perf_counter(), time.process_time(), os.times().user
        result = action()
        times = {"cpu": time.process_time() - cpu, "user": os.times().user - user, "wall": time.perf_counter() - wall}
        print(json.dumps({**times, "bytes": read_status("VmHWM") - initial_bytes}), flush=True)
        return result

    initial_bytes = read_status("VmRSS")
    model = measure_action(lambda: read_model(Path(input_path)))
    if output_path:
        rows = torch.arange(len(model.values["xyz"]))
        measure_action(lambda: write_model(Path(output_path), model.values, model, rows))


def measure_subprocess(command, timeout, directory=None):
    """Return the last measurement, or a lower bound if the process exceeds `timeout` CPU seconds."""
    limits = ["prlimit", f"--cpu={timeout}", "taskset", "--cpu-list", max(os.sched_getaffinity(0))]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run(list(map(str, limits + command)), cwd=directory, env=environment, capture_output=True)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    if result.returncode == -signal.SIGKILL:
        return {"cpu": f"> {timeout - math.ceil(sum(line['cpu'] for line in lines)) - 1}"}
    if result.returncode:
        raise RuntimeError(result.stderr.decode())
    return lines[-1]


def measure_median(command, arguments, directory=None):
    results = [measure_subprocess(command, arguments.timeout, directory)]
    if isinstance(results[0]["cpu"], str) or results[0]["cpu"] > MAX_REPEATED_SECONDS:
        return results[0]
    results += [measure_subprocess(command, arguments.timeout, directory) for _ in range(2)]
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def benchmark_formats(count, directory, arguments):
    def compare_tools(operation, *paths):
        script = "import sys, model_formats; model_formats.measure_in_process(*sys.argv[1:])"
        actual = measure_median([sys.executable, "-c", script, *paths], arguments)
        command = [arguments.node, "--input-type=module", "--eval", _REFERENCE_SCRIPT, paths[0]]
        command += [path.with_name(f"reference-{path.name}") for path in paths[1:]]
        reference = measure_median(command, arguments, arguments.splat_transform)
        times = [result.get(key) for key in CLOCKS for result in (actual, reference)]
        return [f"{count:,}", operation, *times, actual.get("bytes", math.nan) / (BYTES_PER_GAUSSIAN * count)]

    source_path = directory / "source.ply"
    write_ply(source_path, create_values(count))
    for extension in arguments.formats.split(","):
        path = directory / f"model{extension}"
        yield compare_tools(f"write `{extension}`", source_path, path)
        yield compare_tools(f"read `{extension}`", path)
        if extension == SPZ and (directory / "reference-model.spz").exists():
            yield compare_tools("read splat-transform's `.spz`", directory / "reference-model.spz")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splat_transform", type=Path, help="directory of `npm install @playcanvas/splat-transform`")
    parser.add_argument("--node", default="node", help="executable of Node.js 22 or newer")
    parser.add_argument("--counts", default="500000,5000000")
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--timeout", type=int, default=180, help="CPU seconds per process")
    arguments = parser.parse_args()
    times = [f"{tool}{clock}, s" for clock in CLOCKS for tool in ("", "splat-transform, ")]
    for count in map(int, arguments.counts.split(",")):
        with tempfile.TemporaryDirectory() as directory:
            rows = benchmark_formats(count, Path(directory), arguments)
            print_table(["Gaussians", "operation", *times, "peak memory / model"], rows)


if __name__ == "__main__":
    main()
