package meterbook;

import java.io.Closeable;
import java.io.IOException;
import java.util.Locale;
import java.util.Map;
import org.apache.flink.core.fs.FSDataInputStream;
import org.apache.flink.core.fs.FSDataOutputStream;
import org.apache.flink.core.fs.Path;
import org.apache.hadoop.conf.Configuration;
import org.apache.parquet.example.data.Group;
import org.apache.parquet.hadoop.ParquetReader;
import org.apache.parquet.hadoop.ParquetWriter;
import org.apache.parquet.hadoop.api.ReadSupport;
import org.apache.parquet.hadoop.api.WriteSupport;
import org.apache.parquet.hadoop.example.GroupReadSupport;
import org.apache.parquet.hadoop.metadata.CompressionCodecName;
import org.apache.parquet.io.DelegatingPositionOutputStream;
import org.apache.parquet.io.DelegatingSeekableInputStream;
import org.apache.parquet.io.InputFile;
import org.apache.parquet.io.OutputFile;
import org.apache.parquet.io.PositionOutputStream;
import org.apache.parquet.io.SeekableInputStream;
import org.apache.parquet.io.api.Binary;
import org.apache.parquet.io.api.RecordConsumer;
import org.apache.parquet.schema.MessageType;
import org.apache.parquet.schema.MessageTypeParser;

/** Messages as the rows of a Parquet file. docs/streaming.md describes the columns. */
final class Rows {
  private static final long ROW_GROUP_BYTES = 16 << 20;
  private static final MessageType SCHEMA =
      MessageTypeParser.parseMessageType(
          """
          message archive {
            required binary topic (STRING);
            required int32 partition;
            required int64 offset;
            required int64 timestamp (TIMESTAMP(MILLIS,true));
            required binary outcome (STRING);
            optional binary customer (STRING);
            optional binary type (STRING);
            optional int64 occurred_at (TIMESTAMP(MICROS,true));
            optional binary id (STRING);
            optional binary request_id (STRING);
            optional binary data (STRING);
            optional binary sender (STRING);
            optional binary source (STRING);
            optional binary vendor (STRING);
            optional binary extensions (STRING);
            required boolean stamped;
            required boolean attributed;
            optional int64 first_at (TIMESTAMP(MICROS,true));
            optional binary value;
            optional binary headers (STRING);
          }
          """);

  private Rows() {}

  /** Closing the writer leaves the stream open. */
  static ParquetWriter<Message> writer(FSDataOutputStream stream) throws IOException {
    return new Builder(new Output(stream))
        .withConf(new Configuration(false))
        .withCompressionCodec(CompressionCodecName.ZSTD)
        .withRowGroupSize(ROW_GROUP_BYTES)
        .withDictionaryEncoding("id", false)
        .withDictionaryEncoding("data", false)
        .withDictionaryEncoding("offset", false)
        .withDictionaryEncoding("occurred_at", false)
        .withDictionaryEncoding("timestamp", false)
        .withByteStreamSplitEncoding("offset", true)
        .withByteStreamSplitEncoding("timestamp", true)
        .withByteStreamSplitEncoding("occurred_at", true)
        .withStatisticsEnabled("id", false)
        .withStatisticsEnabled("data", false)
        .withSizeStatisticsEnabled(false)
        .build();
  }

  private static final class Columns extends WriteSupport<Message> {
    private RecordConsumer row;
    private int column;

    @Override
    @SuppressWarnings("deprecation")
    public WriteContext init(Configuration configuration) {
      return new WriteContext(SCHEMA, Map.of());
    }

    @Override
    public void prepareForWrite(RecordConsumer consumer) {
      row = consumer;
    }

    @Override
    public void write(Message message) {
      row.startMessage();
      column = 0;
      add(message.topic);
      add(true, () -> row.addInteger(message.partition));
      add(true, () -> row.addLong(message.offset));
      add(true, () -> row.addLong(message.timestamp));
      add(message.outcome.name().toLowerCase(Locale.ROOT));
      add(message.customer);
      add(message.type);
      add(message.occurredAt != 0, () -> row.addLong(message.occurredAt));
      add(message.id);
      add(message.requestId);
      add(message.data);
      add(message.sender);
      add(message.source);
      add(message.vendor);
      add(message.extensions);
      add(true, () -> row.addBoolean(message.stamped));
      add(true, () -> row.addBoolean(message.attributed));
      add(message.firstAt != 0, () -> row.addLong(message.firstAt));
      add(message.value != null, () -> row.addBinary(Binary.fromConstantByteArray(message.value)));
      add(message.headers);
      row.endMessage();
    }

    private void add(String text) {
      add(text != null, () -> row.addBinary(Binary.fromString(text)));
    }

    private void add(boolean isPresent, Runnable value) {
      if (isPresent) {
        row.startField(SCHEMA.getFieldName(column), column);
        value.run();
        row.endField(SCHEMA.getFieldName(column), column);
      }
      column++;
    }
  }

  private static final class Builder extends ParquetWriter.Builder<Message, Builder> {
    Builder(OutputFile file) {
      super(file);
    }

    @Override
    protected Builder self() {
      return this;
    }

    @Override
    @SuppressWarnings("deprecation")
    protected WriteSupport<Message> getWriteSupport(Configuration configuration) {
      return new Columns();
    }
  }

  private record Output(FSDataOutputStream stream) implements OutputFile {
    @Override
    public PositionOutputStream create(long blockSize) {
      return new DelegatingPositionOutputStream(stream) {
        @Override
        public long getPos() throws IOException {
          return stream.getPos();
        }

        @Override
        public void close() throws IOException {
          stream.flush();
        }
      };
    }

    @Override
    public PositionOutputStream createOrOverwrite(long blockSize) {
      return create(blockSize);
    }

    @Override
    public boolean supportsBlockSize() {
      return false;
    }

    @Override
    public long defaultBlockSize() {
      return 0;
    }
  }

  /** Reads back as much of each message as its keys and its fingerprint are made from. */
  static final class Reader implements Closeable {
    private final ParquetReader<Group> file;

    Reader(Path path) throws IOException {
      file =
          new ParquetReader.Builder<Group>(new Input(path)) {
            @Override
            protected ReadSupport<Group> getReadSupport() {
              return new GroupReadSupport();
            }
          }.withConf(new Configuration(false)).build();
    }

    Message next() throws IOException {
      Group row = file.read();
      if (row == null) {
        return null;
      }
      Message message = new Message();
      message.outcome = Outcome.valueOf(text(row, "outcome").toUpperCase(Locale.ROOT));
      if (message.outcome != Outcome.UNREAD) {
        message.customer = text(row, "customer");
        message.type = text(row, "type");
        message.occurredAt = row.getLong("occurred_at", 0);
        message.id = text(row, "id");
        message.requestId = text(row, "request_id");
        message.data = text(row, "data");
        message.vendor = text(row, "vendor");
      }
      return message;
    }

    private static String text(Group row, String column) {
      return row.getFieldRepetitionCount(column) == 0 ? null : row.getString(column, 0);
    }

    @Override
    public void close() throws IOException {
      file.close();
    }
  }

  private record Input(Path path) implements InputFile {
    @Override
    public long getLength() throws IOException {
      return path.getFileSystem().getFileStatus(path).getLen();
    }

    @Override
    public SeekableInputStream newStream() throws IOException {
      FSDataInputStream stream = path.getFileSystem().open(path);
      return new DelegatingSeekableInputStream(stream) {
        @Override
        public long getPos() throws IOException {
          return stream.getPos();
        }

        @Override
        public void seek(long position) throws IOException {
          stream.seek(position);
        }
      };
    }
  }
}
