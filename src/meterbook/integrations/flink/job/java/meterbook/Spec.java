package meterbook;

import java.io.Serializable;
import java.util.HashMap;

/**
 * What `meterbook flink run` asks for. `starting.py` writes it.
 *
 * @param relay the topic on which the books pass on events that they have already validated
 * @param offsets by topic and partition: where to start if there is no state
 * @param commits how many the archive has; with no state, their keys are read back
 * @param keepKeysMicros how old an event may be and still be known by its key
 */
record Spec(
    String archive,
    String relay,
    HashMap<String, HashMap<Integer, Long>> offsets,
    long commits,
    long keepKeysMicros,
    HashMap<String, String> kafka,
    HashMap<String, String> flink)
    implements Serializable {}
