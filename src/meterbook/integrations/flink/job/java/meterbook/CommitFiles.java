package meterbook;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple3;
import org.apache.flink.runtime.execution.SuppressRestartsException;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.runtime.state.StateSnapshotContext;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;

/** Publishes all the subtasks' files of a checkpoint as one commit, once that is complete. */
final class CommitFiles extends AbstractStreamOperator<Void>
    implements OneInputStreamOperator<Tuple3<String, Long, byte[]>, Void> {
  private static final long serialVersionUID = 1;
  private static final ObjectMapper JSON = new ObjectMapper();

  record Pending(long checkpoint, Archive.Commit commit, List<byte[]> finished) {}

  /** `last` and `lastId` are of the latest commit, even if that is still pending. */
  record Saved(long last, String lastId, List<Pending> pending) {}

  private final Spec spec;
  private transient Archive archive;
  private transient ListState<String> state;
  private transient Saved saved;
  private transient List<Tuple3<String, Long, byte[]>> arrived;

  CommitFiles(Spec spec) {
    super();
    this.spec = spec;
  }

  @Override
  public void initializeState(StateInitializationContext context) throws Exception {
    archive = new Archive(spec.archive());
    arrived = new ArrayList<>();
    state =
        context
            .getOperatorStateStore()
            .getListState(new ListStateDescriptor<>("commits", Types.STRING));
    if (context.isRestored()) {
      saved = JSON.readValue(state.get().iterator().next(), Saved.class);
      publishThrough(Long.MAX_VALUE);
    } else {
      String lastId = spec.commits() == 0 ? "" : archive.commit(spec.commits()).id();
      saved = new Saved(spec.commits(), lastId, new ArrayList<>());
    }
    if (archive.has(saved.last() + 1) || saved.last() > 0 && !isIn(saved.last(), saved.lastId())) {
      throw outOfStep();
    }
  }

  @Override
  public void processElement(StreamRecord<Tuple3<String, Long, byte[]>> record) {
    arrived.add(record.getValue().copy());
  }

  @Override
  public void snapshotState(StateSnapshotContext context) throws Exception {
    if (!arrived.isEmpty()) {
      var files = arrived.stream().map(file -> new Archive.File(file.f0, file.f1)).toList();
      var finished = arrived.stream().map(file -> file.f2).toList();
      String id = UUID.randomUUID().toString();
      var commit = new Archive.Commit(saved.last() + 1, id, saved.lastId(), files);
      saved.pending().add(new Pending(context.getCheckpointId(), commit, finished));
      saved = new Saved(commit.number(), id, saved.pending());
      arrived.clear();
    }
    state.update(List.of(JSON.writeValueAsString(saved)));
  }

  @Override
  public void notifyCheckpointComplete(long checkpoint) throws Exception {
    super.notifyCheckpointComplete(checkpoint);
    publishThrough(checkpoint);
    archive.noteCheckpoint(saved.last() - saved.pending().size());
  }

  private void publishThrough(long checkpoint) throws IOException {
    while (!saved.pending().isEmpty() && saved.pending().get(0).checkpoint() <= checkpoint) {
      Pending next = saved.pending().remove(0);
      if (!archive.has(next.commit().number())) {
        for (byte[] file : next.finished()) {
          archive.publish(file);
        }
        archive.add(next.commit());
      } else if (!isIn(next.commit().number(), next.commit().id())) {
        throw outOfStep();
      }
    }
  }

  private boolean isIn(long number, String id) throws IOException {
    return archive.has(number) && archive.commit(number).id().equals(id);
  }

  /** Going on would accept again the events that this state has not seen. */
  private static SuppressRestartsException outOfStep() {
    return new SuppressRestartsException(
        new IllegalStateException(
            "the job's state does not end where the archive does. If no other job writes there,"
                + " run `meterbook flink run --rebuild`"));
  }
}
