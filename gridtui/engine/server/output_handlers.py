"""Handles the requests that read subjobs' output."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator

from gridtui.engine.main_loop import Engine
from gridtui.engine.server.output_files import OutputFile
from gridtui.protocol.flow_control import AdaptiveWindow
from gridtui.protocol.requests import (
    ReadOutputRequest,
    StreamOutputRequest,
)
from gridtui.protocol.responses import OutputChunk


async def handle_read_output(engine: Engine, request: ReadOutputRequest) -> OutputChunk:
    file = OutputFile(
        engine, request.target_id, request.attempt_number, request.stream, errors_by_node={}
    )
    return await file.read_chunk(request.offset, request.max_bytes)


async def handle_stream_output(
    engine: Engine, request: StreamOutputRequest
) -> AsyncGenerator[OutputChunk]:
    """Yield contiguous chunks up to the end of the file, with several reads in flight."""
    file = OutputFile(
        engine, request.target_id, request.attempt_number, request.stream, errors_by_node={}
    )
    window = AdaptiveWindow()

    async def read_chunk(offset: int, length: int) -> OutputChunk:
        requested_at = time.monotonic()
        chunk = await file.read_chunk(offset, length)
        window.record_response(length, requested_at)
        return chunk

    chunk = await read_chunk(request.offset, window.size_bytes)
    yield chunk
    inode = chunk.inode
    requested_offset = received_offset = request.offset + len(chunk.data)
    reads: deque[asyncio.Task[OutputChunk]] = deque()
    try:
        while chunk.data:
            end_offset = chunk.file_size_bytes
            while requested_offset < min(end_offset, received_offset + window.size_bytes):
                length = min(window.chunk_bytes, end_offset - requested_offset)
                reads.append(asyncio.create_task(read_chunk(requested_offset, length)))
                requested_offset += length
            if not reads:
                return
            chunk = await reads.popleft()
            if (chunk.inode, chunk.offset) != (inode, received_offset) or not chunk.data:
                return
            received_offset += len(chunk.data)
            yield chunk
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
