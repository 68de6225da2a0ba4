# ruff: noqa: E501  (pinned messages keep their own line lengths)
import pytest
from expecttest import assert_expected_inline

REP, TP = "data_parallel_replicate_degree", "tensor_parallel_degree"
WITH_TP = f"\ntp_config: {{{TP}: 2}}"


@pytest.fixture
def report(read):
    def report(*contents, **options):
        return "\n".join(
            "\n  ".join([content.replace("\n", "; "), *read(content, 4, **options).warnings])
            for content in contents
        )

    return report


@pytest.mark.parametrize(
    ("version", "content"),
    [
        ("1", "fsdp_config: {}"),
        ("1", f"fsdp_config: {{sharding_strategy: hybrid_shard, {REP}: 2}}" + WITH_TP),
        ("1", f"{REP}: 2\nfsdp_config:\n  {REP}: ${{{REP}}}"),
        ("2", "fsdp_config: {reshard_after_forward: false, data_parallel_shard_degree: 4}"),
        ("2", "fsdp_config: {device_mesh: [0, 1, 2, 3]}"),
    ],
)
def test_what_composer_obeys_raises_no_warning(read, monkeypatch, version, content):
    monkeypatch.setenv("FSDP_VERSION", version)
    assert read(content, 4).warnings == ()


def test_fsdp1(report):
    warnings = report(
        "fsdp_config: {sharding_strategy: HYBRID_SHARD}",
        "fsdp_config: {sharding_strategy: NO_SHARD, process_group: node}",
        "fsdp_config: {sharding_strategy: HYBRID, state_dict_type: local}",
        "fsdp_config: {device_mesh: [2, 2]}",
        "fsdp_config: {reshard_after_forward: false, min_params: 5, colour: red}",
        "fsdp_config: {load_monolith_rank0_only: true, use_orig_params: false}" + WITH_TP,
        f"fsdp_config: {{{REP}: '2', data_parallel_shard_degree: null, verbose: 'false'}}",
        f"fsdp_config: {{}}\n{REP}: 2\ntp_config: {{device_mesh: [4]}}",
    )
    assert_expected_inline(
        warnings,
        """\
fsdp_config: {sharding_strategy: HYBRID_SHARD}
  HYBRID_SHARD has no data_parallel_replicate_degree to go with it, so Composer falls back to FULL_SHARD: full sharding, with no replicas.
fsdp_config: {sharding_strategy: NO_SHARD, process_group: node}
  With NO_SHARD, every rank keeps the whole model, whatever the shard degree.
  With process_group set, Composer does not give this mesh to FSDP. Use the degrees instead.
fsdp_config: {sharding_strategy: HYBRID, state_dict_type: local}
  Composer fails on the sharding_strategy 'HYBRID'. It knows FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD and _HYBRID_SHARD_ZERO2.
  Composer refuses the state_dict_type 'local'. It knows full and sharded.
fsdp_config: {device_mesh: [2, 2]}
  Under FSDP1, Composer refuses device_mesh from 0.24.1 on. In its place write data_parallel_replicate_degree: 2 and data_parallel_shard_degree: 2.
fsdp_config: {reshard_after_forward: false, min_params: 5, colour: red}
  Under FSDP1, Composer ignores min_params and reshard_after_forward.
  fsdp_config.colour is not a key that Composer knows.
fsdp_config: {load_monolith_rank0_only: true, use_orig_params: false}; tp_config: {tensor_parallel_degree: 2}
  Under FSDP1, Composer refuses load_monolith_rank0_only without sync_module_states: true (which llm-foundry sets for init_device: mixed).
  Composer refuses use_orig_params: false with a TP block.
  Composer refuses load_monolith_rank0_only with TP.
fsdp_config: {data_parallel_replicate_degree: '2', data_parallel_shard_degree: null, verbose: 'false'}
  fsdp_config.verbose is the text 'false', which Python takes as true. Unquote it.
  fsdp_config.data_parallel_replicate_degree is '2', which Composer does not convert to an integer. Write a bare integer, or use oc.decode on oc.env.
  fsdp_config.data_parallel_shard_degree is null, which Composer does not convert to an integer. Leave it out.
fsdp_config: {}; data_parallel_replicate_degree: 2; tp_config: {device_mesh: [4]}
  Composer overwrites tp_config.device_mesh, so the plan leaves it out too.
  data_parallel_replicate_degree is outside the FSDP and TP blocks, where Composer does not look. Check its indentation.""",
    )


def test_fsdp2(report, monkeypatch):
    monkeypatch.setenv("FSDP_VERSION", "2")
    warnings = report(
        "fsdp_config: {device_mesh: [[0, 1], [2, 3]]}",
        "fsdp_config: {device_mesh: [[[0, 1], [2, 3]]]}",
        f"fsdp_config: {{{REP}: 2}}" + WITH_TP,
        f"fsdp_config: {{data_parallel_shard_degree: 2}}\ntp_config: {{{TP}: -1}}",
        "fsdp_config: {sharding_strategy: HYBRID_SHARD, limit_all_gathers: true}",
        "parallelism_config: {fsdp2: {}}",
    )
    assert_expected_inline(
        warnings,
        """\
fsdp_config: {device_mesh: [[0, 1], [2, 3]]}
  Under FSDP2, Composer ignores device_mesh and builds a flat mesh of 4. Launch with `composer -m harness.composer train.py CONFIG`, or call harness.composer.patch() before making the Trainer.
fsdp_config: {device_mesh: [[[0, 1], [2, 3]]]}
  Under FSDP2, Composer ignores device_mesh and builds a flat mesh of 4. Launch with `composer -m harness.composer train.py CONFIG`, or call harness.composer.patch() before making the Trainer.
  The grid has a tensor axis, but Composer uses TP only if a TP block sets tensor_parallel_degree: 2.
fsdp_config: {data_parallel_replicate_degree: 2}; tp_config: {tensor_parallel_degree: 2}
  Under FSDP2, Composer ignores data_parallel_replicate_degree and builds shard 2 x tensor 2, with the ranks in order. Launch with `composer -m harness.composer train.py CONFIG`, or call harness.composer.patch() before making the Trainer.
  Under FSDP2, TP fails in Composer: its optimizer keeps the parameters from before TP. Launch with `composer -m harness.composer train.py CONFIG`, or call harness.composer.patch() before making the Trainer.
fsdp_config: {data_parallel_shard_degree: 2}; tp_config: {tensor_parallel_degree: -1}
  Under FSDP2, Composer takes the shard degree as -1, so it refuses a second -1. Launch with `composer -m harness.composer train.py CONFIG`, or call harness.composer.patch() before making the Trainer.
  Under FSDP2, TP fails in Composer: its optimizer keeps the parameters from before TP. Launch with `composer -m harness.composer train.py CONFIG`, or call harness.composer.patch() before making the Trainer.
fsdp_config: {sharding_strategy: HYBRID_SHARD, limit_all_gathers: true}
  HYBRID_SHARD has no data_parallel_replicate_degree to go with it, so this is full sharding.
  Under FSDP2, Composer ignores limit_all_gathers and sharding_strategy.
parallelism_config: {fsdp2: {}}
  Composer ignores parallelism_config.fsdp2 when parallelism_config is a dict, and does not shard the model. Name the block fsdp and set FSDP_VERSION=2, or pass an FSDP2Config.""",
    )


def test_fsdp2_without_the_variable_and_an_idle_override(report):
    warnings = report("fsdp_config: {}", fsdp_version=2, overrides=["nodes=2", "fsdp_config.verbose=true"])
    assert_expected_inline(
        warnings,
        """\
fsdp_config: {}
  Composer reads fsdp_config as FSDP2 only if FSDP_VERSION=2. Otherwise it runs FSDP1.
  The override of nodes changes nothing that the mesh depends on.""",
    )
