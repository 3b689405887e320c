"""Builds the objects that `--json` prints. Their keys are public, and must not be renamed."""

from msgspec import structs

from gridtui.api.status import JobStatus
from gridtui.core.events import Event
from gridtui.core.reporting.views import JobView, NodeView
from gridtui.protocol.responses import EngineStatusResponse, NodeCheckResult, SubjobListEntry


def serialize_job(job: JobView) -> dict[str, object]:
    fields = structs.asdict(JobStatus.from_view(job))
    del fields["counts"]
    return fields


def serialize_subjob(entry: SubjobListEntry) -> dict[str, object]:
    subjob = entry.subjob
    usage = subjob.usage
    return {
        "id": subjob.id,
        "name": subjob.name,
        "step": entry.step_name,
        "state": subjob.state,
        "reason": subjob.reason or None,
        "suspended": subjob.is_suspended,
        "node": subjob.node_name,
        "batch_job": subjob.batch_job_id,
        "attempt": subjob.attempt_count,
        "status": subjob.exit_status,
        "signal": subjob.signal_number,
        "started": subjob.started_at,
        "ended": subjob.ended_at,
        "out": entry.output_path,
        "rep": entry.report_path,
        "cpus": entry.cpu_count,
        "memory": entry.memory_bytes,
        "gpus": entry.gpu_count,
        "gpu_ids": entry.gpu_ids,
        "cpu_time": entry.cpu_seconds,
        "peak_memory": entry.peak_memory_bytes,
        "cpu_percent": usage.cpu_percent if usage else None,
        "memory_used": usage.memory_bytes if usage else None,
        "last_line": (usage and usage.last_line) or None,
        "last_output": usage.last_output_at if usage else None,
        "straggler": subjob.straggler_text or None,
        **({"params": subjob.parameters} if subjob.parameters else {}),
    }


def serialize_node(node: NodeView) -> dict[str, object]:
    return {
        "name": node.name,
        "host": node.host,
        "state": node.connection_state,
        "reason": node.reason,
        "drained": node.drain_reason,
        "slots": node.slot_count,
        "used": node.used_slot_count,
        "memory": node.memory_bytes,
        "memory_used": node.used_memory_bytes,
        "gpus": node.gpu_count,
        "gpus_used": node.used_gpu_count,
        "gpu_holders": node.gpu_holders or {},
        "gpu_error": node.gpu_error or None,
        "load": node.load_average,
        "queues": node.queue_names,
        "failures": node.recent_failures,
    }


def serialize_node_check(result: NodeCheckResult) -> dict[str, object]:
    return {
        "node": result.node_name,
        "topic": "folders" if result.check_name == "directories" else result.check_name,
        "ok": result.is_ok,
        "text": result.text,
    }


def serialize_event(event: Event) -> dict[str, object]:
    return {
        "id": event.id,
        "time": event.occurred_at,
        "kind": event.kind,
        "job": event.job_id,
        "subject": event.subject,
        "text": event.text,
        "operator": event.operator,
        "note": event.note,
    }


def serialize_engine(engine: EngineStatusResponse) -> dict[str, object]:
    return {
        "pid": engine.pid,
        "host": engine.host,
        "version": engine.version,
        "started": engine.started_at,
        "jobs": engine.active_job_count,
        "live": engine.live_attempt_count,
        "trouble": engine.error_message,
    }
