package meterbook;

import java.io.IOException;
import java.time.Duration;
import org.apache.flink.api.common.state.StateTtlConfig;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.runtime.state.KeyGroupRange;
import org.apache.flink.runtime.state.KeyGroupRangeAssignment;
import org.apache.flink.runtime.state.StateInitializationContext;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;

/** Looks up one of each event's keys, and remembers the first event that has it. */
final class Identify extends AbstractStreamOperator<Message>
    implements OneInputStreamOperator<Message, Message> {
  private static final long serialVersionUID = 1;
  // An event may be dated a day ahead, so its key is kept that much longer, and a day for clocks.
  private static final Duration SPARE = Duration.ofDays(2);

  private final Keys keys;
  private final Spec spec;
  private transient boolean isRestored;

  /** The first event's fingerprint and time. */
  private transient ValueState<Tuple2<Long, Long>> first;

  Identify(Keys keys, Spec spec) {
    super();
    this.keys = keys;
    this.spec = spec;
  }

  @Override
  public void initializeState(StateInitializationContext context) {
    isRestored = context.isRestored();
  }

  @Override
  public void open() throws IOException {
    ValueStateDescriptor<Tuple2<Long, Long>> state =
        new ValueStateDescriptor<>("first", Types.TUPLE(Types.LONG, Types.LONG));
    Duration kept = Duration.ofMillis(spec.keepKeysMicros() / 1_000).plus(SPARE);
    state.enableTimeToLive(StateTtlConfig.newBuilder(kept).build());
    first = getRuntimeContext().getState(state);
    if (!isRestored) {
      rebuild();
    }
  }

  @Override
  public void processElement(StreamRecord<Message> record) throws IOException {
    Message message = record.getValue();
    if (keys.isOf(message)) {
      Outcome outcome = lookUp(message);
      if (message.outcome == null) {
        message.outcome = outcome;
      } else if (message.outcome != outcome && message.outcome != Outcome.KNOWN) {
        message.outcome = Outcome.DOUBTFUL;
      }
    }
    output.collect(record);
  }

  private Outcome lookUp(Message event) throws IOException {
    Tuple2<Long, Long> known = first.value();
    // The books' own event came first, even if one that conflicts with it got here before.
    if (known == null || event.outcome == Outcome.KNOWN) {
      first.update(Tuple2.of(event.fingerprint, event.occurredAt));
      return mayBeForgotten(event) ? Outcome.DOUBTFUL : Outcome.ACCEPTED;
    }
    if (known.f1 != event.occurredAt) {
      event.firstAt = known.f1;
      return Outcome.DOUBTFUL;
    }
    return known.f0 == event.fingerprint ? Outcome.DUPLICATE : Outcome.DOUBTFUL;
  }

  private boolean mayBeForgotten(Message event) {
    return event.occurredAt < System.currentTimeMillis() * 1_000 - spec.keepKeysMicros();
  }

  /** The archive has every message that the state has ever seen, in the order that it saw them. */
  private void rebuild() throws IOException {
    var task = getRuntimeContext().getTaskInfo();
    int groups = task.getMaxNumberOfParallelSubtasks();
    KeyGroupRange own =
        KeyGroupRangeAssignment.computeKeyGroupRangeForOperatorIndex(
            groups, task.getNumberOfParallelSubtasks(), task.getIndexOfThisSubtask());
    Archive archive = new Archive(spec.archive());
    for (long number = 1; number <= spec.commits(); number++) {
      for (Archive.File file : archive.commit(number).files()) {
        try (Rows.Reader rows = new Rows.Reader(archive.path(file.path()))) {
          for (Message event = rows.next(); event != null; event = rows.next()) {
            if (keys.isOf(event) && !mayBeForgotten(event)) {
              claimIfOwn(keys.putIn(event), own, groups);
            }
          }
        }
      }
    }
  }

  private void claimIfOwn(Message event, KeyGroupRange own, int groups) throws IOException {
    Tuple2<Long, Long> key = keys.getKey(event);
    if (own.contains(KeyGroupRangeAssignment.assignToKeyGroup(key, groups))) {
      setCurrentKey(key);
      event.fingerprint = Keys.fingerprint(event);
      lookUp(event);
    }
  }
}
