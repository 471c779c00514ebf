// Writes the HFiles beside it with HBase's own writer. Run it in this folder, with the
// Hudi 0.15.0 Spark bundle (which carries HBase) and Spark's jars on the class path:
//
//     java -cp "$BUNDLE:$SPARK_HOME/jars/*" MakeHFiles.java

import java.io.FileOutputStream;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hudi.org.apache.hadoop.hbase.KeyValue;
import org.apache.hudi.org.apache.hadoop.hbase.io.compress.Compression.Algorithm;
import org.apache.hudi.org.apache.hadoop.hbase.io.hfile.HFile;
import org.apache.hudi.org.apache.hadoop.hbase.io.hfile.HFileContextBuilder;
import org.apache.hudi.org.apache.hadoop.hbase.util.ChecksumType;

public class MakeHFiles {
  public static void main(String[] arguments) throws Exception {
    write("deep_index", 120, context(Algorithm.GZ).withBlockSize(100));
    write("uncompressed", 40, context(Algorithm.NONE).withBytesPerCheckSum(512));
    write("crc32_tags", 40,
        context(Algorithm.NONE).withChecksumType(ChecksumType.CRC32).withIncludesTags(true));
    write("empty", 0, context(Algorithm.GZ));
  }

  static HFileContextBuilder context(Algorithm codec) {
    return new HFileContextBuilder().withCompression(codec).withBlockSize(1024);
  }

  static void write(String name, int count, HFileContextBuilder context) throws Exception {
    Configuration settings = new Configuration();
    settings.setInt("hfile.index.block.max.size", 128);
    settings.setInt("hfile.index.block.min.entries", 2);
    try (var file = new FSDataOutputStream(new FileOutputStream(name + ".hfile"), null);
        var writer = HFile.getWriterFactoryNoCache(settings)
            .withOutputStream(file).withFileContext(context.build()).create()) {
      for (int number = 0; number < count; number++) {
        byte[] key = String.format("key-%04d", number).getBytes();
        writer.append(new KeyValue(key, null, null, ("value-" + number).getBytes()));
      }
      writer.appendFileInfo("origin".getBytes(), "hbase".getBytes());
    }
  }
}
